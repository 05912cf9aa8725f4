import json

import pytest
import yaml

from support import forks
from support.training import column

pytestmark = pytest.mark.slow
KEY = "0123456789abcdef" * 2 + "01234567"


def records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, found, pending, at = file.read_bytes(), [], b"", 7
    # LevelDB's log format: blocks of 32 kB, and fragments with a checksum, a length and a kind.
    while at < len(content):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            found.append(Record.FromString(pending))
            pending = b""
    return found


def test_each_stage_is_a_wandb_run_with_metrics_episodes_and_no_key(recipes, serve, talker, tmp_path):
    pytest.importorskip("wandb")
    environ = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": KEY, "SERVER_KEY": KEY}
    environ |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    with serve(talker) as engine:
        stages = [recipes["sft"], recipes["grpo"] | {"engine": engine | {"api_key_env": "SERVER_KEY"}}]
        (tmp_path / "all.yaml").write_text(yaml.safe_dump({"report_to": "wandb", "stages": stages}))
        command = ["train", tmp_path / "all.yaml", "--output_dir", tmp_path / "run"]
        code, log = forks.tooltune(command, tmp_path / "log.txt", environ=environ)
    assert code == 0, log
    ids = set()
    for stage in ("sft", "grpo"):
        found = records(folder := tmp_path / "run" / stage)
        started = next(record.run for record in found if record.HasField("run"))
        config = {item.key: json.loads(item.value_json) for item in started.config.update}
        assert (config["stage"], started.display_name) == (stage, str(folder))
        ids.add(started.run_id)
        items = [item for record in found for item in record.history.item]
        losses = [json.loads(item.value_json) for item in items if "train/loss" in (item.key, *item.nested_key)]
        assert losses == pytest.approx(column(folder, "loss"))
    assert len(ids) == 2 and config["engine"]["api_key_env"] == "SERVER_KEY"
    (file,) = folder.glob("wandb/offline-run-*/files/media/table/**/*.table.json")
    table = json.loads(file.read_text())
    assert len(table["data"]) == 8 and "[user]\nSay something about" in table["data"][0][-1]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
