# An ordinary Accelerate config for two processes, plus the demo_config block that turns DeMo on.
# On a machine without a GPU the processes run on the CPU, and the launcher says so.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port
mixed_precision: 'no'

demo_config:
  method: demo
