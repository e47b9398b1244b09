# What `run.launcher: accelerate` starts workers with, in place of the user's own default config.
# MULTI_GPU is accelerate's name for plain workers, and it starts them on a CPU too.
# Precision and ZeRO come from the recipe, and the counts from the command line.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
gpu_ids: all
rdzv_backend: static
same_network: true
main_process_ip: 127.0.0.1
main_process_port: 0
machine_rank: 0
num_machines: 1
num_processes: 1
use_cpu: false
