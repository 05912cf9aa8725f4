# The wording that the harness adds. A recipe's `agent.prompts` replaces any section, or any component of one.
system: ""

first_message:
  request: "{{ task }}"
  attached: |
    {% for name, text in attachments.items() %}
    <attachment name="{{ name }}">
    {{ text }}
    </attachment>
    {% endfor %}
  earlier_steps: |
    {% for name, result in steps %}
    <earlier_step name="{{ name }}">
    {{ result or "This step ended without a result." }}
    </earlier_step>
    {% endfor %}
  hinted: |
    {% if hints %}
    Notes from a first reading of the task, which may be wrong:
    {{ hints }}
    {% endif %}
  earlier_attempts: |
    {% if failures %}
    You have tried this task before without reaching an answer. Your notes from then:
    {% for failure in failures %}
    [Attempt {{ loop.index }}]
    {{ failure }}
    {% endfor %}
    {% endif %}

rollback: |
  Your {{ "reply was" if rollbacks | length == 1 else "replies were" }} discarded, and no tool ran:
  {% for rollback in rollbacks %}
  {{ loop.index }}. {{ rollback.detail }}
  {% endfor %}
  Write the turn again.

hints: |
  Read the task below, and do not solve it. List briefly what is easy to get wrong in it: ambiguous words,
  units, and the form that the answer must take.

  <task>
  {{ task }}
  </task>

summary:
  closing: |
    {% if stop_reason != "finished" %}
    There is no room for more work.
    {% endif %}
    Call no more tools. Say what you found, and end with your best answer to the task, written as \boxed{answer}.
  request: |
    <task>
    {{ task }}
    </task>

llm_answer: |
  Below are a task and a report on it. Give the answer that the report reaches, in the form that the task asks for,
  written as \boxed{answer}. Add nothing of your own. If the report reaches no answer, write \boxed{}.

  <task>
  {{ task }}
  </task>

  <report>
  {{ summary }}
  </report>

failure_summary: |
  This attempt is over, and the next will start without this conversation. Call no tools. Leave it three short notes.
  Failure type: one of incomplete, blocked, misdirected or format_missed.
  What happened: what you tried, and where it stopped.
  Useful findings: facts and sources that are worth keeping.
