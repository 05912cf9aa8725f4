# Each GPU holds the whole model. Start here.
# accelerate launch --config_file launchers/ddp.yaml --num_processes N RECIPE
distributed_type: MULTI_GPU
compute_environment: LOCAL_MACHINE
num_processes: 8
num_machines: 1
machine_rank: 0
rdzv_backend: static
same_network: true
# The dtype of the recipe decides precision.
mixed_precision: "no"
