python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
# A full cold start from a teacher whose habits a small model cannot copy, then GRPO.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dialect: mirau
environment:
  name: shop
  sandbox: monty
  options: {mental_shares: {left: 0.8, cost: 0.8}}
agent:
  max_turns: 5
max_length: 1536
max_completion_length: 104
eval_tasks: 100
eval_on_start: false
adam_beta1: 0.7
output_dir: runs/learning
stages:
  - stage: sft
    num_tasks: 256
    batch_size: 4
    learning_rate: 1.5e-3
    warmup_steps: 1
    adam_beta2: 0.95
    max_grad_norm: 0.05
  - stage: grpo
    batch_size: 6
    num_generations: 4
    max_steps: 12
    eval_steps: 6
    learning_rate: 1e-4
# """
