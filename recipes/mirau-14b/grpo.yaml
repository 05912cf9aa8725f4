python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
# all.yaml has the commands.
stage: grpo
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
adapter: runs/mirau-14b-dpo
output_dir: runs/mirau-14b-grpo

engine:
  name: vllm
  url: http://127.0.0.1:8000/v1
batch_size: 24
num_generations: 8
max_steps: 200
learning_rate: 1e-5
lr_scheduler_type: constant

# DAPO: its loss and clip are the defaults. These add its refills and its overlong penalty.
max_refills: 2
overlong_tokens: 8192
overlong_ramp: 2048

save_steps: 10
eval_steps: 20
eval_on_start: false
# """
