"""Root and other users are confined by different means, so root runs the suite again as another user."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.sandboxes import WITH_SHELL, require

USER = "54321"
PROJECT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_SHELL)
def test_the_suite_passes_for_an_ordinary_user(name):
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv")
    require("bubblewrap")
    require(name)
    # A private view of the files, in which the user can reach an interpreter or a checkout under a closed folder.
    needed = sorted({Path(sys.base_prefix), Path(sys.prefix), PROJECT})
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 0o001}
    view = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL", "--perms", "1777", "--tmpfs", "/tmp"]
    for folder in sorted(closed):
        view += ["--tmpfs", folder]
    for path in needed:
        view += ["--dir", path.parent, "--ro-bind", path, path]
    become = ["setpriv", "--reuid", USER, "--regid", USER, "--clear-groups", "--inh-caps=-all"]
    tests = [sys.executable, "-m", "pytest", "tests/sandboxes", "-q", "-p", "no:cacheprovider", "--ignore", __file__]
    environment = {"PATH": os.environ["PATH"], "HOME": "/tmp", "USER": "tester"}
    result = subprocess.run([*view, *become, *tests, "-k", name], cwd=PROJECT, env=environment, capture_output=True)
    report = (result.stdout + result.stderr).decode()
    assert result.returncode == 0, report
    if "SKIPPED" in report:
        pytest.skip(report[report.index("SKIPPED") :].splitlines()[0])
