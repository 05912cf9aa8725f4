"""`tooltune export`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from ..data.errors import UserError


def export(
    run: Path,
    /,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
    format: Literal["adapter", "merged"] = "adapter",
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    model: str | None = None,
    dialect: str | None = None,
    push: str | None = None,
    public: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Write a run's adapter or merged model, ready to deploy.

    Args:
        run: A run folder, one of its checkpoints, or any PEFT adapter.
        output: A new or empty folder.
        format: A PEFT adapter, or a whole model with the adapter added to its weights.
        dtype: Of a merged model. `auto` keeps the base model's, unless rounding to it would undo the training.
        model: The base model, if it is no longer where the run says.
        dialect: How an adapter that was trained elsewhere writes tools.
        push: Upload the export to this new or empty repository on the Hub, such as me/my-agent.
        public: Let everyone see that repository.
    """
    if public and not push:
        raise UserError("--public goes with --push.")

    from ..train.export import export_run
    from ..train.export.commands import describe_deployment
    from ..train.export.hub import check_repository, push_export

    output = output.expanduser()
    if push:
        check_repository(push, public=public)
    export_run(run, output, format, model=model, dialect=dialect, dtype=dtype)
    deployment = describe_deployment(output)
    print(f"Wrote and checked {output}. These serve it as the model '{deployment.name}':", file=sys.stderr)
    for server, command in deployment.commands.items():
        print(f"\n# {server}\n{command}", flush=True)
    for note in deployment.notes:
        print(f"\n{note}", file=sys.stderr)
    if push:
        print(f"\nPushed to {push_export(output, push, public=public)}", file=sys.stderr)
