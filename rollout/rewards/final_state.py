"""A reward for what the episode leaves behind."""

from typing import Any

from ...data.errors import UserError
from ...data.trajectory import Trajectory
from ..environment import Session, Task
from .calls import same_value
from .reward import Reward


class FinalState(Reward):
    """1 if `session.state` holds the task's `expected_state`, and the working folder its `expected_files`.

    The task's `removed_files` must be gone, and its other files must be as they were.
    """

    allow_extra_files: bool = False
    """Overlook new files that the task does not mention."""

    def check(self, task: Task) -> None:
        _expectations(task)

    async def grade(self, session: Session, trajectory: Trajectory) -> float:
        state, written, removed = _expectations(session.task)
        if not all(key in session.state and same_value(session.state[key], value) for key, value in state.items()):
            return 0.0
        return not (written or removed) or await self._holds(session, written, removed)

    async def _holds(self, session: Session, written: dict[str, str], removed: list[str]) -> bool:
        # The host reads the files, so nothing that the model did inside the sandbox can sway the check.
        expected = {path: content for path, content in session.task.files.items() if path not in removed}
        expected |= {path: text.encode() for path, text in written.items()}
        try:
            extra = set(await session.sandbox.list_files()) - expected.keys()
            if extra.intersection(removed) or (extra and not self.allow_extra_files):
                return False
            for path, content in expected.items():
                if (await session.sandbox.read_file(path)).rstrip(b"\n") != content.rstrip(b"\n"):
                    return False
        except OSError:
            return False
        return True


def _expectations(task: Task) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    state, written, removed = (task.data.get(key) for key in ("expected_state", "expected_files", "removed_files"))
    if not (state or written or removed):
        raise UserError(f"Task {task.id} needs `expected_state`, `expected_files` or `removed_files`.")
    return state or {}, written or {}, removed or []
