python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
# all.yaml has the commands.
stage: sft
model: Qwen/Qwen2.5-14B-Instruct
dtype: bfloat16
dialect: mirau
environment:
  name: linux
  sandbox: bubblewrap  # or landlock, in a container that denies user namespaces
agent:
  max_turns: 20
max_length: 16384
max_completion_length: 2048
output_dir: runs/mirau-14b-sft

# With no `dataset`, SFT learns the environment's scripted solutions. For your own trajectories:
# dataset: {path: data/trajectories.jsonl, validation: 0.02}
num_tasks: 2000
lora:
  r: 64
  lora_alpha: 128
batch_size: 32
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 0.05
num_train_epochs: 2
# """
