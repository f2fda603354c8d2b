# The weights, gradients and optimizer state are sharded, a decoder layer at a time.
#   accelerate launch --config_file examples/accelerate/fsdp2.yaml --num_processes 8 train.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
