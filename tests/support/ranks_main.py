"""Run under `accelerate launch`: a list of training jobs, with each rank's outcome of each written to a file."""

import json
import os
import signal
import sys
from functools import partial
from pathlib import Path

from support.training import run, when
from tooltune.data.errors import UserError
from tooltune.train.ranks import Interrupted


def crash():
    raise ZeroDivisionError("A bug on one rank.")


ACTIONS = {"terminate": partial(signal.raise_signal, signal.SIGTERM), "crash": crash}

if __name__ == "__main__":
    if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
        import deepspeed

        # On a CPU it would first spend minutes compiling a shared-memory shortcut that GPUs do not use.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    plan, rank, outcomes = Path(sys.argv[1]), os.environ["RANK"], {}
    for name, job in json.loads(plan.read_text()).items():
        os.environ.update(job.get("environ", {}))
        if "action" in job and rank == job["rank"]:
            when(job["moment"], ACTIONS[job["action"]])
        try:
            outcomes[name] = run(job["recipe"], resume=job.get("resume", False))["steps"]
        except UserError as error:
            outcomes[name] = str(error)
        except Interrupted as stop:
            outcomes[name] = f"exit {stop.code}"
        plan.with_name(f"outcomes-{rank}.json").write_text(json.dumps(outcomes))
