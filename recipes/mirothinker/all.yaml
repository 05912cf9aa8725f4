python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
#
# MiroThinker's three stages as LoRA on Qwen3-30B-A3B, with the research tools, for eight 80 GB GPUs.
# It has not been run at full size, or on the MiroVerse data, whose licence you should read first.
#
# Two GPUs sample:
#   CUDA_VISIBLE_DEVICES=6,7 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve Qwen/Qwen3-30B-A3B \
#     --host 127.0.0.1 --port 8000 --tensor-parallel-size 2 --max-model-len 40960 \
#     --enable-lora --max-lora-rank 64 --max-loras 2 --logprobs-mode processed_logprobs
# Six train, and share the weights out:
#   tooltune train all.yaml --dry-run
#   CUDA_VISIBLE_DEVICES=0,1,2,3,4,5 accelerate launch --config_file launchers/zero3.yaml --num_processes 6 all.yaml
#
# Launched one by one, sft.yaml and dpo.yaml need no server, and can have all eight.
output_dir: runs/mirothinker
engine:
  name: vllm
  url: http://127.0.0.1:8000/v1
stages: [sft.yaml, dpo.yaml, grpo.yaml]
# """
