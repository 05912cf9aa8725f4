python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
# all.yaml has the commands.
stage: sft
model: Qwen/Qwen3-30B-A3B
dtype: bfloat16
dialect: mirothinker
max_length: 40960
output_dir: runs/mirothinker-sft

dataset:
  path: miromind-ai/MiroVerse-v0.1:MiroVerse-v0.1-all:train
  drop: [repeated_turn, looping_text, unknown_tool, malformed_call]
  validation: 0.002
lora:
  r: 64
  lora_alpha: 128
  # The experts and their router stay as they are.
  target_modules: [q_proj, k_proj, v_proj, o_proj]
batch_size: 128
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 0.1
weight_decay: 0.1
num_train_epochs: 3
# """
