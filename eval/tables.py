"""Results as rows of text, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence

from .comparison import Change
from .failures import Failure
from .summary import Summary

Cells = list[str]

_MEANS = {
    "reward": ("Mean reward", ".3f"),
    "turns": ("Turns an episode", ".1f"),
    "prompt_tokens": ("Prompt tokens an episode", ",.0f"),
    "completion_tokens": ("Sampled tokens an episode", ",.0f"),
    "seconds": ("Seconds an episode", ",.1f"),
}


def success(summary: Summary) -> str:
    if summary.accuracy is None or summary.interval is None:
        return "not graded"
    return f"{summary.accuracy:.1%} ({summary.interval[0]:.1%} to {summary.interval[1]:.1%})"


def summary_table(summaries: Mapping[str, Summary], metrics: Mapping[str, Mapping[str, float]]) -> list[Cells]:
    """A header, then a row for each figure that any of the runs has."""
    columns = [_figures(summary, metrics[label]) for label, summary in summaries.items()]
    names = sorted(dict.fromkeys(name for column in columns for name in column), key=lambda name: name[0])
    return [["", *summaries], *([name[1], *(column.get(name, "–") for column in columns)] for name in names)]


def change_table(changes: Sequence[Change]) -> list[Cells]:
    header = ["Change", "Tasks", "Points (95% interval)", "Gained", "Lost", "p", "Verdict"]
    return [header] + [
        [
            f"{change.before} → {change.after}",
            str(change.tasks),
            f"{100 * change.difference:+.1f} ({100 * change.interval[0]:+.1f} to {100 * change.interval[1]:+.1f})",
            str(len(change.gained)),
            str(len(change.lost)),
            f"{change.p_value:.3f}" if change.p_value >= 0.001 else "<0.001",
            change.verdict,
        ]
        for change in changes
    ]


def _figures(summary: Summary, metrics: Mapping[str, float]) -> dict[tuple[int, str], str]:
    """By the place of its section, and its name."""
    several = len(summary.pass_at_k) > 1
    sections = [
        {"Success (95% interval)": success(summary)},
        {f"  {name}": success(group) for name, group in summary.groups.items()},
        {name.replace("_", " ").capitalize(): f"{value:.1%}" for name, value in metrics.items()},
        {"Tasks": str(summary.tasks), "Correct episodes": f"{summary.correct} of {summary.total - summary.not_graded}"},
        {"Not graded": str(summary.not_graded)} if summary.not_graded else {},
        {f"pass@{k}": f"{rate:.1%}" for k, rate in summary.pass_at_k.items() if several},
        {f"pass^{k}": f"{rate:.1%}" for k, rate in summary.pass_all_k.items() if k > 1},
        *(
            {f"Failed: {kind.replace('_', ' ')}": str(summary.failures[kind])} if kind in summary.failures else {}
            for kind in Failure
        ),
        {title: format(summary.means[name], form) for name, (title, form) in _MEANS.items() if name in summary.means},
    ]
    return {(place, name): text for place, section in enumerate(sections) for name, text in section.items()}
