import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from support.exports import export_command
from support.hub import TOKEN, Hub
from support.serving import running


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    hub = Hub()
    with running(hub.app) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url.removesuffix("/v1"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path_factory.mktemp("hub") / "token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


def test_a_push_is_private_whole_and_free_of_local_paths(hub, sft_run, tiny_model, tmp_path, capsys):
    export_command(sft_run, "-o", tmp_path, "--push", "me/agent")

    repository = hub.repositories["me/agent"]
    assert repository["private"]
    assert hub.commits == 1
    local = {file.relative_to(tmp_path).as_posix(): file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    config = repository["files"]["adapter_config.json"]
    assert repository["files"] == local | {".gitattributes": b"", "adapter_config.json": config}
    assert json.loads(config)["base_model_name_or_path"] == Path(tiny_model()).name
    for private in (TOKEN, tiny_model(), str(tmp_path), str(sft_run)):
        assert not any(private.encode() in content for content in repository["files"].values())
    assert TOKEN not in "".join(capsys.readouterr())


def test_public_is_asked_for(hub, sft_run, tmp_path):
    export_command(sft_run, "-o", tmp_path, "--format", "merged", "--push", "agent", "--public")
    assert not hub.repositories["me/agent"]["private"]
    assert "model.safetensors" in hub.repositories["me/agent"]["files"]


@pytest.mark.parametrize(
    ("existing", "token", "message"),
    [
        ({"private": False, "files": {}}, TOKEN, "is public"),
        ({"private": True, "files": {"README.md": b"mine"}}, TOKEN, "already holds files"),
        ({"private": True, "files": {}}, "hf_wrong", "hf auth login"),
    ],
)
def test_a_push_that_cannot_go_well_is_refused_before_any_work(
    hub, sft_run, tmp_path, monkeypatch, existing, token, message
):
    hub.repositories["me/agent"] = existing
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(SystemExit, match=message):
        export_command(sft_run, "-o", tmp_path / "out", "--push", "agent")
    assert hub.commits == 0
    assert not list(tmp_path.iterdir())


def test_a_failed_upload_keeps_the_export(hub, sft_run, tmp_path):
    hub.out_of_space = True
    with pytest.raises(SystemExit, match="The export is whole"):
        export_command(sft_run, "-o", tmp_path, "--push", "me/agent")
    assert hub.commits == 0
    assert (tmp_path / "adapter_model.safetensors").is_file()
