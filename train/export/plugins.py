"""Copy the servers' plugins into an export, with the modules that they import, so that no server needs tooltune."""

import ast
import shutil
from pathlib import Path

FOLDER = "deploy"
SWIFT_PLUGIN, VLLM_PLUGIN = f"{FOLDER}/swift_plugin.py", f"{FOLDER}/vllm_plugin.py"

_ROOT = Path(__file__).parents[2]
_SERVERS = Path(__file__).with_name("servers")
_PACKAGE = "tooltune_runtime"
_ENTRY = '''"""Written by `tooltune export`. README.md has the command that loads this plugin."""

import sys
from pathlib import Path

here = Path(__file__).absolute().parent
sys.path.insert(0, str(here))

from {package}.train.export.servers.{module} import register

register(here.parent)
'''


def write_plugins(export: Path, dialect: str) -> None:
    # vLLM has parsers of its own for the native formats.
    entries = {SWIFT_PLUGIN: "ms_swift"} | ({} if dialect == "native" else {VLLM_PLUGIN: "vllm"})
    # Dialects are imported by name, and read their templates from disk.
    files = {file for file in (_ROOT / "data" / "dialects").iterdir() if file.suffix in (".py", ".jinja")}
    files |= {_SERVERS / f"{module}.py" for module in entries.values()}
    for file in _with_imports(files):
        copy = export / FOLDER / _PACKAGE / file.relative_to(_ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    for entry, module in entries.items():
        (export / entry).write_text(_ENTRY.format(package=_PACKAGE, module=module), encoding="utf-8")


def _with_imports(files: set[Path]) -> set[Path]:
    found, waiting = set(files), [file for file in files if file.suffix == ".py"]
    while waiting:
        file = waiting.pop()
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                place = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                candidates = {place.with_suffix(".py"), *(place / f"{name.name}.py" for name in node.names)}
                new = set(filter(Path.is_file, candidates)) - found
                found |= new
                waiting += new
    return found
