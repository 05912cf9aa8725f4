"""The Python process that holds an episode's variables."""

import _ast
import _socket as socket
import os
import sys
from types import ModuleType

from . import descriptors

MAX_ERROR_CHARS = 1000
FILENAME = "<code>"


def serve(keeper: socket.socket) -> None:
    """Each request is a file of source. Each reply is a marker byte and then the error, if any."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    sys.argv = [""]
    sys.path.insert(0, "")
    sys.modules["builtins"].__dict__.update(exit=sys.exit, quit=sys.exit)
    own_pid = os.getpid()
    while (source := descriptors.receive(keeper)) is not None:
        with open(source, encoding="utf-8") as file:
            code = file.read()
        error = _run(code, vars(main))
        if os.getpid() != own_pid:  # The code forked, and this is the child.
            return
        keeper.send(b"." + error[:MAX_ERROR_CHARS].encode(errors="replace"))


def _run(code: str, variables: dict[str, object]) -> str:
    try:
        tree = compile(code, FILENAME, "exec", _ast.PyCF_ONLY_AST)
        assert isinstance(tree, _ast.Module)
        ends_in_expression = bool(tree.body) and isinstance(tree.body[-1], _ast.Expr)
        last = compile(_ast.Interactive([tree.body.pop()]), FILENAME, "single") if ends_in_expression else ""
        exec(compile(tree, FILENAME, "exec"), variables)
        exec(last, variables)
    except SystemExit as leaving:
        return "" if leaving.code in (None, 0) else f"SystemExit: {leaving.code}"
    except BaseException as error:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    return ""
