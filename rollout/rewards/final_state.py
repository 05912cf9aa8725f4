"""A reward for what the episode leaves behind."""

from ...data.errors import UserError
from ...data.trajectory import Trajectory
from ..environment import Session, Task
from .calls import same_value
from .reward import Reward


class FinalState(Reward):
    """1 if the working folder holds the task's `expected_files`, and `session.state` its `expected_state`.

    `expected_files` gives a path's text, or null for a file that must be gone. Other files must be as they were.
    """

    allow_extra_files: bool = False
    """Overlook new files that the task does not mention."""

    def check(self, task: Task) -> None:
        files, state = task.data.get("expected_files") or {}, task.data.get("expected_state") or {}
        well_formed = isinstance(files, dict) and all(isinstance(text, str | None) for text in files.values())
        if not (well_formed and isinstance(state, dict) and (files or state)):
            raise UserError(f"Task {task.id} needs `expected_files` (path: text or null) or `expected_state`.")

    async def grade(self, session: Session, trajectory: Trajectory) -> float:
        self.check(session.task)
        state, files = session.task.data.get("expected_state") or {}, session.task.data.get("expected_files")
        if not all(key in session.state and same_value(session.state[key], value) for key, value in state.items()):
            return 0.0
        return not files or await self._holds(session, files)

    async def _holds(self, session: Session, changes: dict[str, str | None]) -> bool:
        # The host reads the files, so nothing that the model did inside the sandbox can sway the check.
        expected = {path: content for path, content in session.task.files.items() if path not in changes}
        expected |= {path: text.encode() for path, text in changes.items() if text is not None}
        try:
            extra = set(await session.sandbox.list_files()) - expected.keys()
            if extra & changes.keys() or (extra and not self.allow_extra_files):
                return False
            for path, content in expected.items():
                if (await session.sandbox.read_file(path)).rstrip(b"\n") != content.rstrip(b"\n"):
                    return False
        except OSError:
            return False
        return True
