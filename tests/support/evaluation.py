"""Files and commands for the tests of evaluation."""

import io
import json
from contextlib import redirect_stdout

from tooltune.cli import main


def write_lines(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def read_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def eval_text(*arguments):
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main(["eval", *map(str, arguments)])
        except SystemExit as ended:
            if ended.code:
                raise
    return printed.getvalue()


def eval_json(*arguments):
    return json.loads(eval_text(*arguments, "--json"))


def score(folder, benchmark, data, predictions, *more):
    """`predictions` is a list of lines, or a mapping from id to text."""
    if isinstance(predictions, dict):
        predictions = [{"id": id, "prediction": text} for id, text in predictions.items()]
    file = write_lines(folder / "given.jsonl", predictions)
    return eval_json("score", "--benchmark", benchmark, "--data", data, "--predictions", file, *more)
