# DeepSpeed shards the gradients and optimizer state. Every GPU holds all the weights.
#   accelerate launch --config_file examples/accelerate/zero2.yaml --num_processes 8 train.py
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 2
  zero3_init_flag: false
  offload_optimizer_device: none
  gradient_accumulation_steps: auto
  gradient_clipping: auto
