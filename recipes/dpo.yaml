python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
stage: dpo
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
adapter: runs/sft
output_dir: runs/dpo

# With no `dataset`, DPO pairs the policy's own right and wrong episodes.
num_tasks: 6
num_generations: 4
batch_size: 4
# The demo has time for one step. Remove this to train on all the pairs.
max_steps: 1
# Keep this low: a wrong episode is mostly right turns, and pushing hard against it unlearns them.
learning_rate: 3e-5
sft_weight: 1.0
eval_on_start: false
# """
