# The recipe of bfcl_after_sft.sh, which gives it a `dataset`.
stage: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
dialect: mirau
max_length: 2048
batch_size: 8
num_train_epochs: 1
learning_rate: 1.0e-3
warmup_steps: 3
