import json
from importlib.metadata import version

from tooltune.cli import main


def doctor(*arguments):
    try:
        main(["doctor", *arguments])
    except SystemExit as leaving:
        assert not leaving.code


def test_doctor_reports_what_works_and_how_to_fix_the_rest(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    doctor("--json")
    report = json.loads(capsys.readouterr().out)
    assert report["libraries"]["torch"] == version("torch")
    assert report["dtype"] in ("float32", "bfloat16")
    assert report["sandboxes"]["monty"] == {"available": True, "problem": None}
    assert not report["sandboxes"]["bubblewrap"]["available"]

    doctor()
    text = capsys.readouterr().out
    assert "apt-get install bubblewrap" in text
    assert version("transformers") in text
