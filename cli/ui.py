"""`tooltune ui`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from ..data.errors import UserError
from .train import Overrides

DEFAULT_RUNS = "runs"
Repeatable = Annotated[tuple[str, ...], Parameter(negative=())]


def ui(
    runs: Annotated[str, Parameter(allow_leading_hyphen=True)] = DEFAULT_RUNS,
    /,
    *overrides: Overrides,
    agent: Repeatable = (),
    data: Repeatable = (),
    tools: str | None = None,
    playground_dir: Path = Path("playground"),
    max_upload_mb: Annotated[int, Parameter(validator=validators.Number(gt=0))] = 32,
    host: str = "127.0.0.1",
    port: int = 8100,
    api_key_env: str | None = None,
) -> None:
    """Browse runs, episodes and data, and try agents, in a web page.

    Args:
        runs: The folder that holds the runs. It is only read.
        overrides: Recipe keys for the playground's agents, such as --temperature 0.
        agent: A recipe, export or model to offer in the playground beside the runs. Repeat it for several.
        data: A data set to offer beside those in the runs folder. Repeat it for several.
        tools: A file of tool schemas, for rows that carry none.
        playground_dir: Where conversations, and the trajectories saved from them, are kept.
        max_upload_mb: The most that one message and its files may take.
        host: Any address but loopback needs --api-key-env.
        port: Zero takes a free one.
        api_key_env: The environment variable that holds the key which the page and other clients must send.
    """
    from ..ui.access import address_of, http_server, listen, required_key
    from ..ui.web.app import web_app

    if runs.startswith("--"):
        runs, overrides = DEFAULT_RUNS, (runs, *overrides)
    # The default folder may be yet to come, as when the page is started before the first run.
    if runs != DEFAULT_RUNS and not Path(runs).expanduser().is_dir():
        raise UserError(f"There is no folder {runs}.")
    key = required_key(host, api_key_env)
    with listen(host, port) as listener:
        app = web_app(
            Path(runs),
            playground_dir,
            key=key,
            agents=agent,
            overrides=overrides,
            data=data,
            tools=tools,
            max_upload_mb=max_upload_mb,
        )
        print(f"Showing {runs} at {address_of(listener)}", file=sys.stderr, flush=True)
        with suppress(KeyboardInterrupt):
            http_server(app).run([listener])
