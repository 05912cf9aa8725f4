"""A comparison as one HTML file, with no script and nothing to fetch."""

from pathlib import Path

from jinja2 import Environment, StrictUndefined

from .comparison import Comparison
from .failures import Failure
from .tables import change_table, success, summary_table

FLIPS_SHOWN = 100


def write_report(comparison: Comparison, file: Path) -> None:
    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = templates.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
    summaries = comparison.summaries
    page = template.render(
        comparison=comparison,
        summaries=summaries,
        summary_table=summary_table(summaries, comparison.metrics),
        change_table=change_table(comparison.changes),
        kinds=[kind.value for kind in Failure if any(kind in summary.failures for summary in summaries.values())],
        most_attempts=max(max(summary.pass_at_k) for summary in summaries.values()),
        success=success,
        flips_shown=FLIPS_SHOWN,
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(page, encoding="utf-8", errors="replace")
