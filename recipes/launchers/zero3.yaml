# The weights are shared out too, for a model that does not fit one GPU. Episodes need the vllm engine.
# accelerate launch --config_file launchers/zero3.yaml --num_processes N RECIPE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  deepspeed_multinode_launcher: standard
compute_environment: LOCAL_MACHINE
num_processes: 8
num_machines: 1
machine_rank: 0
rdzv_backend: static
same_network: true
# The dtype of the recipe decides precision.
mixed_precision: "no"
