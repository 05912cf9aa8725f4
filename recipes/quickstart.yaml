python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
output_dir: runs/quickstart
stages: [sft.yaml, dpo.yaml, grpo.yaml]
# """
