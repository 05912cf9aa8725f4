"""Commands in processes of their own. They are forked from one that has already imported torch."""

import multiprocessing
import os
import resource
import sys
from functools import partial

from support.training import when

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["tooltune.cli", "tooltune.train.run", "transformers.models.llama.modeling_llama", "peft.tuners.lora.bnb"]
)


def tooltune(arguments, log, moment=None, action=None, count=1, environ=None):
    """The exit code and standard error. `action` is called inside the process, at the moment that `when` finds."""
    process = _FORKS.Process(
        target=_main, args=(list(map(str, arguments)), str(log), moment, action, count, environ or {})
    )
    process.start()
    process.join()
    return process.exitcode, log.read_text()


def send(number):
    return partial(_signal_own_group, number)


def fill_disk():
    """From here on no file can grow past 20 kB."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def exhaust_memory():
    """The next forward pass asks the allocator for more than any machine has."""
    import torch

    torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))


def _signal_own_group(number):
    os.killpg(os.getpid(), number)


def _main(arguments, log, moment, action, count, environ):
    import torch

    from tooltune.cli import main

    os.setpgid(0, 0)
    os.environ.update(environ)
    torch.set_num_threads(1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if moment:
        when(moment, action, count)
    try:
        main(arguments)
    finally:
        sys.stderr.flush()
