"""The built-in benchmarks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from statistics import fmean

from ..data.errors import UserError
from ..data.registry import register, resolve
from . import rubrics, rules
from .benchmark import Benchmark, BenchmarkOptions
from .bfcl import CATEGORIES, Bfcl
from .calls import CallBenchmark, NextCall
from .question_benchmark import QuestionBenchmark
from .questions import Questions
from .summary import Outcome


def _simpleqa_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    correct = sum(bool(outcome.success) for outcome in outcomes)
    attempted = sum(rubrics.NOT_ATTEMPTED not in outcome.components for outcome in outcomes)
    return {
        "not_attempted": 1 - attempted / len(outcomes),
        "correct_given_attempted": correct / max(attempted, 1),
        "f_score": 2 * correct / (len(outcomes) + attempted),
    }


def _futurex_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Levels 1 to 4 weigh 10, 20, 30 and 40%."""
    marks = {level: [one.reward for one in outcomes if one.group == f"level {level}"] for level in (1, 2, 3, 4)}
    means = {level: fmean(rewards) for level, rewards in marks.items() if rewards}
    return {"weighted_score": fmean(list(means.values()), list(means))} if means else {}


_CHINESE_INSTRUCTION = "请把最终答案写在 \\boxed{} 里。"
_GAIA = Questions(
    hub="gaia-benchmark/GAIA:2023_all:validation",
    id=("task_id",),
    answer=("Final answer", "answer"),
    group=("Level",),
    instruction=(
        "Put your final answer in \\boxed{}. It is matched exactly, so give only a number without units, the fewest "
        "words that answer, or a list of those with commas between them."
    ),
    rule=rules.GAIA,
    rubric=rubrics.EQUIVALENCE,
    submission=("task_id", "model_answer"),
)
_HLE = Questions(hub="cais/hle:test", group=("category",), rubric=rubrics.HLE)
_BROWSECOMP = Questions(
    hub="smolagents/browse_comp:test",
    question=("problem",),
    key=lambda canary: sha256(canary).digest(),
    rubric=rubrics.BROWSECOMP,
)
_FUTUREX = Questions(
    hub="futurex-ai/Futurex-Past",
    question=("prompt",),
    answer=("ground_truth",),
    group=("level",),
    instruction="",
    rule=rules.FORECAST,
    metrics=_futurex_metrics,
)

BUILT_IN = {
    "gaia-validation": _GAIA,
    "gaia-test": replace(_GAIA, hub="gaia-benchmark/GAIA:2023_all:test", graded=lambda _: False, rubric=None),
    "hle": _HLE,
    "hle-text": replace(_HLE, keep=lambda row: not any(map(row.get, ("image", "file_path", "file_name")))),
    "browsecomp": _BROWSECOMP,
    "browsecomp-zh": replace(
        _BROWSECOMP,
        hub="PALIN2018/BrowseComp-ZH:test",
        question=("Question",),
        instruction=_CHINESE_INSTRUCTION,
        rubric=rubrics.BROWSECOMP_ZH,
    ),
    "xbench-deepsearch": Questions(
        hub="xbench/DeepSearch:train",
        question=("prompt",),
        key=lambda canary: canary,
        instruction=_CHINESE_INSTRUCTION,
        rubric=rubrics.XBENCH,
    ),
    "webwalkerqa": Questions(hub="callanwu/WebWalkerQA:main", rubric=rubrics.EQUIVALENCE),
    "frames": Questions(
        hub="google/frames-benchmark:test",
        id=("Unnamed: 0", "", "id"),
        question=("Prompt", "question"),
        answer=("Answer", "true_answer"),
        rubric=rubrics.EQUIVALENCE,
    ),
    "simpleqa": Questions(
        hub="basicv8vc/SimpleQA:test",
        question=("problem", "question"),
        answer=("answer", "true_answer"),
        rubric=rubrics.SIMPLEQA,
        metrics=_simpleqa_metrics,
    ),
    "finsearchcomp": Questions(
        hub="ByteSeedXpert/FinSearchComp:all",
        id=("prompt_id",),
        ids_repeat=True,
        question=("prompt",),
        answer=("response_reference", "ground_truth"),
        group=("label",),
        needs=("judge_system_prompt", "judge_prompt_template"),
        # The answers of T1 are live market data, which went stale when the set was published.
        graded=lambda row: not any("T1" in str(row.get(name)) for name in ("prompt_id", "task_id", "label")),
        instruction="",
        rule=None,
        rubric=rubrics.ROWS_OWN,
    ),
    "futurex": replace(
        _FUTUREX, hub="futurex-ai/Futurex-Online", graded=lambda _: False, submission=("id", "prediction")
    ),
    "futurex-past": _FUTUREX,
    "gsm8k": Questions(
        hub="openai/gsm8k:main:test",
        reference=lambda solution: solution.rpartition("####")[2].strip(),
        tools=("python",),
        rule=rules.NUMBER,
    ),
    "bfcl": Bfcl,
    **{f"bfcl-{category.replace('_', '-')}": partial(Bfcl, categories=(category,)) for category in CATEGORIES},
    "next-call": NextCall.load,
}
for _name, _declared in BUILT_IN.items():
    register("benchmark", _name)(_declared)


def open_benchmark(name: str, options: BenchmarkOptions) -> Benchmark:
    """`name` stands for a `Questions`, or for anything that makes a Benchmark from the options."""
    declared = resolve("benchmark", name)
    benchmark = QuestionBenchmark(declared, options) if isinstance(declared, Questions) else declared(options)
    if options.judge and isinstance(benchmark, CallBenchmark):
        raise UserError(f"{name} compares calls, so it takes no judge.")
    ids = Counter(task.id for task in benchmark.tasks("test"))
    if not ids:
        raise UserError(f"{options.data or name} holds no tasks.")
    for task_id, count in ids.most_common(1):
        if count > 1:
            raise UserError(f"{options.data or name} has {count} tasks with the id '{task_id}'.")
    return benchmark
