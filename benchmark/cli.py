"""`sar-ear TOOL ...`, which is `python -m benchmark.TOOL ...` for a project that has installed this one."""

import ast
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def tools() -> dict[str, str]:
    """Each module that has a `main`, with the first line of its docstring. None of them is imported for this."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*.py")):
        tree = ast.parse(path.read_bytes())
        if path.stem != "cli" and any(getattr(node, "name", "") == "main" for node in tree.body):
            found[path.stem] = str(ast.get_docstring(tree)).splitlines()[0]
    return found


def main(argv: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    known = tools()
    if name in ("-h", "--help"):
        print("usage: sar-ear TOOL [--help] [options]\n")
        print("\n".join(f"  {tool:<15}{summary}" for tool, summary in known.items()))
        return
    tool = name.replace("-", "_")
    if tool not in known:
        sys.exit(f"error: unknown tool {name!r}. Choose from: {', '.join(known)}.")
    sys.argv = [f"sar-ear {tool}", *rest]
    sys.path.append(os.getcwd())  # for an environment of your own
    if not importlib.util.find_spec("benchmark"):  # a checkout's DrawerWorld runs have that name in their ids
        sys.modules["benchmark"] = sys.modules[str(__package__)]
    try:
        module = importlib.import_module(f".{tool}", __package__)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. The tools need the `benchmark` extra.")
    module.main()
