# The same as demo.yaml, but with MT-DAO: each worker steps alone, and the workers are averaged as they drift apart.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port
mixed_precision: 'no'

demo_config:
  method: mtdao
