python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
stage: sft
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
output_dir: runs/sft

# With no `dataset`, SFT learns the environment's scripted solutions.
num_tasks: 160
batch_size: 4
learning_rate: 1.5e-3
warmup_steps: 1
# For a run of a few dozen steps: a short memory, and gradients clipped to one size so that late steps still count.
adam_beta1: 0.7
adam_beta2: 0.95
max_grad_norm: 0.05
lora:
  r: 16
# """
