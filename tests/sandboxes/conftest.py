import tempfile

import psutil
import pytest


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def nothing_left_behind(tmp_path_factory, monkeypatch):
    """Fails a test that leaves a process or a temporary file."""
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    this = psutil.Process()
    children = set(this.children(recursive=True))
    yield
    assert set(this.children(recursive=True)) <= children
    assert list(temporary.iterdir()) == []
