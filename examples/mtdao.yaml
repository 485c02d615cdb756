# demo.yaml with the other method: local steps, and an averaging now and then.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port
mixed_precision: 'no'

demo_config:
  method: mtdao
  sync_every: 32
