"""The host's files that a CPython sandbox may read: system programs, the interpreter and chosen packages."""

import py_compile
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import cache_from_source
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ...data.errors import UserError

SYSTEM = (
    *(f"{parent}/{name}" for parent in ("/usr", "") for name in ("bin", "sbin", "lib", "lib64")),
    *("/usr/libexec", "/usr/include", "/usr/share", "/etc/alternatives", "/etc/ld.so.cache"),
)


@dataclass(frozen=True)
class Runtime:
    python: Path
    links: Path
    """Holds links to the interpreter (`bin`) and the packages (`packages`), and the keeper, compiled (`inside`)."""
    readable: list[Path]
    hidden: list[Path]
    """Folders under `readable` in which a verifier or its answers might be installed."""
    packages: list[Path]
    """Readable even where they lie in a hidden folder."""


def prepare_runtime(folder: Path, package_names: Sequence[str]) -> Runtime:
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    libraries = {Path(sys.base_prefix, name).resolve() for name in ("lib", sys.platlibdir)}
    readable = [path for path in dict.fromkeys([*map(Path, SYSTEM), *sorted(libraries), python]) if path.exists()]

    private = {Path.cwd(), Path(__file__).parents[2], Path(sysconfig.get_path("purelib"))}
    for root in readable:
        private.update(root.glob("python*/*-packages"))
    hidden = [
        path
        for path in sorted({path.resolve() for path in private})
        if any(root in path.parents for root in readable) and path.is_dir()
    ]
    hidden = [path for path in hidden if not any(other in path.parents for other in hidden)]

    links, packages = folder / "runtime", _package_paths(package_names)
    targets = {"bin/python": python, "bin/python3": python, **{f"packages/{path.name}": path for path in packages}}
    for made in (links, links / "bin", links / "packages"):
        made.mkdir()
        made.chmod(0o755)
    for name, target in targets.items():
        (links / name).symlink_to(target)
    _cache_bytecode(packages)
    keeper = shutil.copytree(
        Path(__file__).with_name("inside"), links / "inside", ignore=shutil.ignore_patterns("__pycache__")
    )
    keeper.chmod(0o755)
    for source in keeper.glob("*.py"):
        py_compile.compile(str(source), str(keeper / "__pycache__" / Path(cache_from_source(source.name)).name))
    return Runtime(python, links, readable, hidden, packages)


def _package_paths(names: Sequence[str]) -> list[Path]:
    """The top-level files and folders of these distributions, and of those that they require."""
    paths: set[Path] = set()
    waiting, seen = list(names), set()
    while waiting:
        if (name := canonicalize_name(waiting.pop())) in seen:
            continue
        seen.add(name)
        try:
            found = distribution(name)
        except (PackageNotFoundError, ValueError):
            raise UserError(f"sandbox.packages needs '{name}', which is not installed here.") from None
        tops = {file.parts[0] for file in found.files or ()} | set((found.read_text("top_level.txt") or "").split())
        paths.update(Path(str(found.locate_file(top))) for top in tops - {"..", "__pycache__"})
        required = map(Requirement, found.requires or ())
        waiting += [each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""})]
    return sorted(path.parent.resolve() / path.name for path in paths if path.exists())


def _cache_bytecode(packages: list[Path]) -> None:
    """Some installers compile nothing, and a sandbox cannot save bytecode: each episode would compile sympy anew."""
    for package in packages:
        source = package / "__init__.py"
        if source.exists() and not Path(cache_from_source(str(source))).exists():
            command = [sys.executable, "-I", "-c", "import sys; __import__(sys.argv[1])", package.name]
            subprocess.run(command, capture_output=True, check=False)
