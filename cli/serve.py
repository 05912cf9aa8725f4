"""`tooltune serve`."""

import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from cyclopts import Parameter

from ..data.errors import UserError
from .train import Overrides


def serve(
    source: str | None = None,
    /,
    *overrides: Overrides,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key_env: str | None = None,
    name: str | None = None,
    adapter_loading: Annotated[bool, Parameter(negative=())] = False,
    record: Path | None = None,
    proxy: str | None = None,
    proxy_key_env: str | None = None,
) -> None:
    """Serve a model over the OpenAI API.

    Args:
        source: A run folder, an adapter, an export, a recipe, or a model's folder or Hub id.
        overrides: Recipe keys, such as --dialect mirau or --max_length 8192.
        host: Any address but loopback needs --api-key-env.
        port: Zero takes a free one.
        api_key_env: The environment variable that holds the key which clients must send.
        name: The model's name in the API. By default, the last part of its path.
        adapter_loading: Let clients load adapters from this machine's disk, as training's vllm engine does.
        record: Save the conversations to this JSON Lines file, as training data.
        proxy: Load no model, and pass requests on to this base URL. It goes with --record.
        proxy_key_env: The environment variable that holds that endpoint's key. By default, clients send their own.
    """
    from ..rollout.endpoint import read_key
    from ..ui.access import address_of, http_server, listen, required_key
    from ..ui.server.recording import Recorder

    if proxy and (source or overrides or name or adapter_loading or not record):
        raise UserError("A proxy loads no model, and records: tooltune serve --proxy URL --record FILE.")
    if not proxy and (not source or proxy_key_env):
        raise UserError("Name what to serve, as in `tooltune serve runs/sft`, or give --proxy URL --record FILE.")
    key = required_key(host, api_key_env)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(host, port))
        recorder = stack.enter_context(Recorder(record)) if record else None
        if proxy and recorder:
            from ..ui.server.proxy import proxy_app

            name = _check_upstream(proxy, listener.getsockname()[1])
            app = proxy_app(name, recorder, key=key, upstream_key=proxy_key_env and read_key(proxy_key_env))
        else:
            from ..ui.target import Target, find_target

            found = find_target(str(source), overrides)
            target = Target(name or found.name, found.settings)

            from ..ui.server.app import model_app

            name = f"{target.name} ({target.settings.dialect} dialect)"
            app = model_app(target, key=key, adapter_loading=adapter_loading, recorder=recorder)
        print(f"Serving {name} at {address_of(listener)}/v1", file=sys.stderr, flush=True)
        # Uvicorn raises the signal again once it has stopped, and the record must still be closed.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        with suppress(KeyboardInterrupt):
            http_server(app).run([listener])
    if recorder:
        print(f"{recorder.file} holds {recorder.conversations} conversations.", file=sys.stderr)


def _check_upstream(given: str, own_port: int) -> str:
    from ..rollout.endpoint import check_url
    from ..ui.access import is_loopback

    try:
        url = check_url(given)
    except ValueError as error:
        raise UserError(f"--proxy: {error}") from None
    if is_loopback(urlsplit(url).hostname or "") and urlsplit(url).port == own_port:
        raise UserError("The proxy would send requests to itself. Give it another --port.")
    return url
