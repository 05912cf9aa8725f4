python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
stage: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dialect: mirau
environment:
  name: shop
  sandbox: monty
  options: {mental_shares: {left: 0.5}}
agent:
  max_turns: 5
max_length: 1536
max_completion_length: 104
eval_tasks: 100
adapter: runs/dpo
output_dir: runs/grpo

batch_size: 8
num_generations: 4
max_steps: 4
learning_rate: 1e-4
lr_scheduler_type: constant
adam_beta1: 0.7
eval_on_start: false
# """
