python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
# all.yaml has the commands.
stage: dpo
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
adapter: runs/mirau-14b-sft
output_dir: runs/mirau-14b-dpo

# With no `dataset`, DPO pairs the policy's own right and wrong episodes. For your own pairs:
# dataset: {path: data/pairs.jsonl, validation: 0.02}
num_tasks: 1000
num_generations: 4
batch_size: 32
learning_rate: 1e-5
beta: 0.1
sft_weight: 0.1
eval_on_start: false
# """
