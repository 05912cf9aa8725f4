python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
#
# A cold start and GRPO for an 8B model on one 24 GB card, by QLoRA. It needs `pip install "tooltune[qlora]"`.
# It has not been run at full size. The built-in Linux chores stand in for your own tasks and data.
#   tooltune train all.yaml --dry-run
#   tooltune train all.yaml
model: Qwen/Qwen3-8B
dtype: bfloat16
load_in_4bit: true
activation_checkpointing: true
dialect: mirau
environment:
  name: linux
  sandbox: bubblewrap  # or landlock, in a container that denies user namespaces
agent:
  max_turns: 12
max_length: 8192
max_completion_length: 512
eval_tasks: 64
output_dir: runs/single-gpu

stages:
  - stage: sft
    # With no `dataset`, SFT learns the environment's scripted solutions. For your own trajectories:
    # dataset: {path: data/trajectories.jsonl, validation: 0.05}
    num_tasks: 512
    lora: {r: 16, lora_alpha: 32}
    batch_size: 8
    learning_rate: 2e-4
    warmup_steps: 0.05

  - stage: grpo
    batch_size: 4
    num_generations: 8
    max_steps: 100
    learning_rate: 2e-5
    lr_scheduler_type: constant
    max_refills: 1
    save_steps: 10
    eval_steps: 20
    eval_on_start: false
# """
