python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
stage: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
dialect: mirau
environment:
  name: shop
  sandbox: monty
agent:
  max_turns: 6
max_length: 1536
max_completion_length: 104
eval_tasks: 104
output_dir: runs/sft

# With no `dataset`, SFT learns the environment's scripted solutions.
num_tasks: 160
batch_size: 4
learning_rate: 1e-3
warmup_steps: 3
adam_beta2: 0.95
lora:
  r: 16
# """
