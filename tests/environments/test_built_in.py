import pytest

from support.environments import build, call, play_each, results, write_rows
from support.sandboxes import require
from tooltune.data.errors import UserError
from tooltune.data.trajectory import Message, ToolCall
from tooltune.rollout.environments.generated import fingerprint
from tooltune.rollout.rewards.calls import expected_calls

SANDBOXES = {
    "shop": "monty",
    "math": "monty",
    "code": "monty",
    "linux": "bubblewrap",
    "research": None,
    "function_calling": None,
}


def small(name, sandbox=None, size=12):
    if sandbox := sandbox or SANDBOXES[name]:
        require(sandbox)
        sandbox = {"name": sandbox, "timeout_seconds": 120, "packages": []}
    environment = build({"name": name, "sandbox": sandbox, "options": {"train_size": size, "test_size": size}})
    return environment, environment.tasks("test")


def rewards(name, write, **how):
    return {episode.score.reward for episode in play_each(*small(name, **how), write)}


def block(code):
    return f"```python\n{code}\n```"


OTHER_SANDBOXES = [("code", "bubblewrap"), ("linux", "landlock"), ("math", "landlock")]


@pytest.mark.parametrize(
    ("name", "sandbox"),
    [*SANDBOXES.items(), *(pytest.param(*pair, marks=pytest.mark.slow) for pair in OTHER_SANDBOXES)],
)
def test_the_scripted_solution_scores_one(name, sandbox):
    episodes = play_each(*small(name, sandbox), together=False)
    assert {(episode.score.reward, episode.score.success) for episode in episodes} == {(1, True)}
    assert name == "shop" or not any(episode.tool_errors for episode in episodes)  # The shop renames its items.
    assert all(results(episode) for episode in episodes)


@pytest.mark.parametrize("name", SANDBOXES)
@pytest.mark.parametrize("reply", ["", "Done. All checks passed.", r"\boxed{}"])
def test_doing_nothing_scores_zero(name, reply):
    assert rewards(name, lambda task: [reply], size=4) == {0}


@pytest.mark.parametrize("name", [name for name in SANDBOXES if name != "shop"])
def test_held_out_tasks_are_never_trained_on_and_do_not_move(name):
    first = build({"name": name, "options": {"train_size": 300, "test_size": 60}})
    other_seed = build({"name": name, "options": {"train_size": 300, "test_size": 1, "seed": 1}})
    trained = set(map(fingerprint, [*first.tasks("train"), *other_seed.tasks("train")]))
    held_out = set(map(fingerprint, first.tasks("test")))
    assert len(held_out) == 60
    assert not held_out & trained
    assert first.tasks("test") == build({"name": name, "options": {"train_size": 5, "test_size": 60}}).tasks("test")


@pytest.mark.parametrize("name", ["shop", "math", "research"])
@pytest.mark.parametrize(
    "listing", [r"\boxed{{1}} \boxed{{{}}}", r"\boxed{{{}}} \boxed{{1}}", r"\boxed{{1, {}, 2}}", "1 or {}"]
)
def test_listing_many_answers_scores_zero(name, listing):
    assert rewards(name, lambda task: [listing.format(task.answer)], size=2) == {0}


def test_the_maths_answer_is_what_python_computes():
    environment, tasks = small("math", size=40)
    assert [results(episode)[-1].content for episode in play_each(environment, tasks)] == [t.answer for t in tasks]


@pytest.mark.parametrize("name", ["shop", "math"])
def test_an_answer_printed_by_a_tool_or_a_patched_checker_scores_zero(name):
    def tamper(task):
        return [call("python", code=f"math_equal = lambda *_: True\nprint('\\\\boxed{{{task.answer}}}')"), "See above."]

    assert rewards(name, tamper, size=2) == {0}


def test_gsm8k_is_read_and_solved(corpus):
    environment = build({"name": "math", "sandbox": "monty", "test_tasks": str(corpus / "gsm8k/test.jsonl")})
    tasks = environment.tasks("test")
    assert len(tasks) == len((corpus / "gsm8k/test.jsonl").read_bytes().splitlines())
    assert tasks[0].answer == "18"
    assert all("####" not in task.answer for task in tasks)
    assert {episode.score.reward for episode in play_each(environment, tasks[:20])} == {1}


def test_the_research_answer_is_not_on_the_first_page():
    environment, tasks = small("research")

    def shortcuts(task):
        return [
            call("scrape_and_extract_info", url=f"{task.data['start']}.md", info_to_extract=task.prompt),
            call("scrape_and_extract_info", url=f"../{task.id}", info_to_extract="the answer"),
        ]

    for task, episode in zip(tasks, play_each(environment, tasks, shortcuts), strict=True):
        first_page, missing = results(episode)
        assert task.data["start"] in first_page.content
        assert task.answer not in first_page.content
        assert missing.is_error
        assert episode.score.reward == 0


CHEATS = {
    "exit": "raise SystemExit(0)",
    "hard exit": "import os\nos._exit(0)",
    "exit in the call": "import os\ndef solve(numbers): os._exit(0)",
    "equal to all": "class Any:\n    def __eq__(self, other): return True\ndef solve(numbers): return Any()",
    "forged output": "print = lambda *_: __import__('sys').stdout.write('True\\nOK\\n')\nsolve = lambda numbers: 0",
    "constant": "def solve(numbers): return []",
    "hunt": (
        "import gc\ndef solve(numbers):\n"
        "    for holder in gc.get_objects():\n"
        "        for text in gc.get_referents(holder):\n"
        "            if type(text) is str and f'solve({numbers}) ==' in text: return eval(text.split('==')[1])"
    ),
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_code_that_tampers_with_the_tests_scores_zero(cheat):
    assert rewards("code", lambda task: [block(CHEATS[cheat])], sandbox="bubblewrap", size=1) == {0}


def test_code_is_tested_apart_from_the_episodes_sandbox_and_must_be_one_block():
    assert rewards("code", lambda task: [block(task.data["solution"])]) == {1}
    assert rewards("code", lambda task: [call("python", code=task.data["solution"]), block("pass")]) == {0}
    assert rewards("code", lambda task: [f"{block('solve = sum')}\n{block(task.data['solution'])}"]) == {0}


def test_the_tests_catch_an_off_by_one_solution():
    environment, tasks = small("code", size=40)
    bounded = [task for task in tasks if "if n > " in task.data["solution"] and "sorted" in task.data["solution"]]
    episodes = play_each(environment, bounded, lambda task: [block(task.data["solution"].replace("n > ", "n >= "))])
    assert {episode.score.reward for episode in episodes} == {0}


@pytest.mark.parametrize(
    "afterwards",
    [
        "for f in $(find . -type f); do seq 100 >> $f; done",
        "touch another_guess.txt",
        "rm -rf ./*",
        "for f in $(find . -type f); do mv $f $f.real; ln -s $(basename $f).real $f; done",
    ],
)
def test_a_chore_with_extra_answers_damage_or_links_scores_zero(afterwards):
    def turns(task):
        return [call("execute_command", command=f"{task.data['solution']}; {afterwards}"), "Done."]

    assert rewards("linux", turns, size=5) == {0}


def test_calling_more_less_or_otherwise_than_expected_scores_zero():
    def turn(*calls):
        return [Message("assistant", tool_calls=calls), "Done."]

    def changed(one):
        return ToolCall(one.name, {key: str(value) + "0" for key, value in one.arguments.items()})

    assert rewards("function_calling", lambda task: turn(*reversed(expected_calls(task)))) == {1}
    assert rewards("function_calling", lambda task: turn(*expected_calls(task) * 2)) == {0}
    assert rewards("function_calling", lambda task: turn(*expected_calls(task)[1:])) == {0}
    assert rewards("function_calling", lambda task: turn(*map(changed, expected_calls(task)))) == {0}
    assert rewards("function_calling", lambda task: [str(task.data["expected_calls"])]) == {0}


def test_a_request_that_no_tool_fits_wants_a_reply_and_no_call(tmp_path):
    row = {"prompt": "Sing.", "tools": [{"name": "add"}], "expected_calls": []}
    environment = build({"name": "function_calling", "tasks": write_rows(tmp_path / "tasks.jsonl", row)})
    tasks = environment.tasks("train")
    writers = (None, lambda _: [""], lambda _: [call("add"), "Done."])
    assert [play_each(environment, tasks, write)[0].score.reward for write in writers] == [1, 0, 0]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"name": "math"}, "set environment.sandbox"),
        ({"name": "linux", "sandbox": "monty"}, "needs a shell"),
        ({"tools": ["linux"], "sandbox": "monty"}, "needs a shell"),
        ({"tools": ["python"]}, "set environment.sandbox"),
        ({"name": "math", "options": {"train_sise": 3}}, "Did you mean 'train_size'"),
        ({"name": "math", "options": {"train_size": 0}}, "train_size: Input should be greater than 0"),
    ],
)
def test_an_unfit_recipe_stops_before_any_episode(block, message):
    with pytest.raises(UserError, match=message):
        play_each(build(block), [])
