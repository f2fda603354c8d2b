# Every GPU holds the whole model.
#   accelerate launch --config_file examples/accelerate/ddp.yaml --num_processes 8 train.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
