python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
# all.yaml has the commands.
stage: grpo
model: Qwen/Qwen3-30B-A3B
dtype: bfloat16
dialect: mirothinker
max_length: 40960
adapter: runs/mirothinker-dpo
output_dir: runs/mirothinker-grpo

environment:
  tasks: data/questions.jsonl  # yours, with `question` and `answer` in each row
  test_fraction: 0.05
  tools:
    - name: web  # needs SERPER_API_KEY and JINA_API_KEY
    - name: mirothinker_python
  sandbox: bubblewrap  # or landlock, in a container that denies user namespaces
  rewards:
    # Correctness less a format penalty. The answer must match exactly, unless you name a model to judge it:
    # options: {judge: {url: https://api.openai.com/v1, model: gpt-4.1, api_key_env: OPENAI_API_KEY}}
    - name: mirothinker
agent:
  max_turns: 40
  context: {keep_tool_results: 5}
max_completion_length: 4096

engine:
  name: vllm
  url: http://127.0.0.1:8000/v1
batch_size: 64
num_generations: 8
max_steps: 200
learning_rate: 2e-5
lr_scheduler_type: constant
filter_episodes: true
save_steps: 5
eval_steps: 20
# """
