import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "data": set(),
    "model": {"data"},
    "rollout": {"data", "model"},
    "eval": {"data", "rollout"},
    "train": {"data", "model", "rollout", "eval"},
    "ui": {"data", "model", "rollout", "eval", "train", "cli"},
    "cli": {"data", "model", "rollout", "eval", "train", "ui"},
}


def imported_modules(file):
    package = ["tooltune", *file.relative_to(ROOT).parent.parts]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = package[: len(package) - node.level + 1] if node.level else []
            origin += node.module.split(".") if node.module else []
            yield from ([*origin, alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    imports = [(file, module) for file in (ROOT / folder).rglob("*.py") for module in imported_modules(file)]
    assert any(module[0] == "tooltune" for _, module in imports)
    allowed = MAY_IMPORT[folder] | {folder}
    assert [(file, module) for file, module in imports if module[0] == "tooltune" and module[1] not in allowed] == []
    assert folder != "data" or [file for file, module in imports if module[0] == "torch"] == []


def test_help_loads_no_heavy_library():
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from tooltune.cli import main; main()"
    shown = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True, check=True).stdout
    assert "quickstart" in shown
    assert not {"torch", "transformers", "datasets", "numpy"} & set(shown.split())


def test_the_wheel_holds_every_source_file_template_and_recipe(tmp_path):
    source = tmp_path / "source"
    for folder in [*MAY_IMPORT, "recipes"]:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    expected = {f"tooltune/{file.relative_to(source)}" for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "import sys; from setuptools.build_meta import build_wheel; build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, capture_output=True, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("tooltune/")} == expected
