# An ordinary Accelerate config for two processes. Without a GPU they run on the CPU, and the launcher says so.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port
mixed_precision: 'no'

demo_config:
  method: demo
  topk: 64
