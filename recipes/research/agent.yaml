python: ...; from tooltune.cli import launch; launch(__file__); r"""
# The first and last lines let `accelerate launch` run this file.
#
# A lead that delegates to a researcher, which delegates to a reader. One adapter plays all three.
# Run it from this folder:
#   tooltune chat agent.yaml
#   tooltune eval run agent.yaml
#   tooltune train agent.yaml
# The documents and tasks are made up, and far too few to learn from. Put your own in their place.
stage: grpo
model: Qwen/Qwen3-4B-Instruct-2507
output_dir: runs/research

environment:
  tasks: train.jsonl
  test_tasks: test.jsonl
  sandbox: monty
  tools:
    - name: documents
      options: {folder: documents}
  rewards: [answer]

agent:
  prompts:
    system:
      role: You answer questions from a library of documents, which only your researcher can see.
      method: Ask for one fact at a time, and rely on nothing that you have not been told.
      ending: When you know the answer, write it as \boxed{answer}, without units or thousands separators.
  environment_tools: []
  sub_agents: [researcher]
  skills: skills
  max_turns: 8
  max_attempts: 2
  rollback: true
  input_processors: [file_content]
  output_processors:
    - name: summary
      options: {only_at_limit: true}
    - boxed_answer
    - failure_summary
  budget: {max_turns: 60}

  agents:
    researcher:
      description: Finds one fact in the library, and says where it stands.
      prompts:
        system: |
          You find facts in a library. Search it, and have the reader open any page whose snippet is not enough.
          Report the fact and its link, or say that the library does not have it.
          Your work serves this larger question: {{ main_task }}
      environment_tools: [google_search]
      sub_agents: [reader]
      max_turns: 8
      rollback: true
      context: {keep_tool_results: 5, max_result_chars: 6000}
      output_processors: &report_at_limit
        - name: summary
          options: {only_at_limit: true}

    reader:
      description: Opens a page and answers a question about it. Give it the link and the question.
      system_prompt: Open the page that you are given, and quote what answers the question.
      environment_tools: [scrape_and_extract_info]
      max_turns: 3
      rollback: true
      output_processors: *report_at_limit

max_length: 8192
max_completion_length: 512
batch_size: 4
num_generations: 8
max_steps: 20
learning_rate: 2e-5
# """
