# Run this command on each of two machines. ADDRESS is the address of the first; R is 0 there and 1 on the second.
#   accelerate launch --config demo_two_nodes.yaml --main_process_ip ADDRESS --machine_rank R train_accelerate.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2  # the total over all machines
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no'

demo_config:
  method: demo
