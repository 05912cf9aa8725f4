# Each GPU holds the whole model, and a share of the gradients and the optimiser.
# accelerate launch --config_file launchers/zero2.yaml --num_processes N RECIPE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
compute_environment: LOCAL_MACHINE
num_processes: 8
num_machines: 1
machine_rank: 0
rdzv_backend: static
same_network: true
# The dtype of the recipe decides precision.
mixed_precision: "no"
