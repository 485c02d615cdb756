# Run on each of two machines, with R = 0 on the one at ADDRESS and R = 1 on the other:
#   accelerate launch --config demo_two_nodes.yaml --main_process_ip ADDRESS --machine_rank R train_accelerate.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2  # on all machines together
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no'

demo_config:
  method: demo
  topk: 64
