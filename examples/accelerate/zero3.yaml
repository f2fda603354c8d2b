# DeepSpeed shards the weights, gradients and optimizer state, and does so while the model loads.
#   accelerate launch --config_file examples/accelerate/zero3.yaml --num_processes 8 train.py
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  offload_optimizer_device: none
  offload_param_device: none
  gradient_accumulation_steps: auto
  gradient_clipping: auto
