python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
# all.yaml has the commands.
stage: dpo
model: Qwen/Qwen3-30B-A3B
dtype: bfloat16
dialect: mirothinker
max_length: 40960
adapter: runs/mirothinker-sft
output_dir: runs/mirothinker-dpo

dataset:
  path: miromind-ai/MiroVerse-v0.1:MiroVerse-DPO:MuSiQue_14B_DPO
  validation: 0.02
batch_size: 32
learning_rate: 1e-5
weight_decay: 0.05
num_train_epochs: 3
beta: 0.1
sft_weight: 0.1
# """
