"""Finds the code that trained a run: one of the five scripts, or a user's copy of one."""

import functools
import importlib
import importlib.util
import re
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from .common import COPIES as COPIES
from .common import FORMAT, RunError, load_tensors
from .common import SCRIPTS as SCRIPTS
from .common import run_errors as run_errors
from .formats import FORMATS

ROOT = Path(__file__).parent.parent


def run_folder(path: Path) -> Path:
    """A run's folder, from itself or from its checkpoint's path."""
    return (path.parent if path.name == "checkpoint.pt" else path).expanduser()


def open_checkpoint(run_dir: Path) -> dict[str, Any]:
    """The checkpoint of whichever script wrote the run."""
    if not (path := run_dir / "checkpoint.pt").is_file():
        raise RunError(f"there is no checkpoint in {run_dir}. Give the folder of a run.")
    checkpoint = load_tensors(path)
    if not isinstance(checkpoint, dict) or checkpoint.get("format") not in FORMATS:
        raise RunError(f"{path} is not a checkpoint of format 1 or {FORMAT}. Open it with the release that wrote it.")
    if checkpoint["script"] not in SCRIPTS:
        raise RunError(f"{path} has SCRIPT = {checkpoint['script']!r}. A copy must keep the name that it came with.")
    return checkpoint


def family_of(path: Path) -> str:
    """The script that a file is, or is a copy of, as its `SCRIPT` says. Empty if it is neither."""
    if not path.is_file():
        return path.stem if path.stem in SCRIPTS else ""
    match = re.search(rb"""^SCRIPT = ["'](\w+)""", path.read_bytes(), re.MULTILINE)
    return name if match and (name := match[1].decode()) in SCRIPTS else ""


def load_script(path: Path) -> ModuleType:
    """The script at a path. A file with a script's own name and code is that script."""
    stock = ROOT / path.name
    if path.stem in SCRIPTS and (not path.is_file() or path.read_bytes() == stock.read_bytes()):
        return importlib.import_module(path.stem)
    return load_copy(path.resolve(), zlib.crc32(path.read_bytes()))


@functools.cache
def load_copy(path: Path, checksum: int) -> ModuleType:
    name = f"copy_{len(COPIES)}_{re.sub(r'[^a-zA-Z0-9]', '_', path.stem)}"
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # for what it imports from beside itself
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise RunError(f"cannot load {path}: {error!r}") from error
    COPIES.append(module)
    return module


def script_of(checkpoint: dict[str, Any], run_dir: Path) -> ModuleType:
    """The script that a checkpoint names, where it then was or, for a copy, by its name in the current folder.

    Code inside the run's folder is never loaded: it would have come with the run, from whoever sent that.
    """
    source = Path(checkpoint.get("source", f"{checkpoint['script']}.py"))
    places = [source] if source.is_absolute() else []
    if source.stem not in SCRIPTS or code_of(checkpoint)[-1] != "stock":
        places.append(Path(source.name))
    places = [path for path in places if path.is_file() and not path.resolve().is_relative_to(run_dir.resolve())]
    others = []
    for script in map(load_script, filter(family_of, places)):
        if not other_code(script, checkpoint):
            return script
        others.append(script)
    if others:
        return others[0]
    if source.stem not in SCRIPTS:
        raise RunError(f"{run_dir} was trained by {source}, which is gone. Put that script in the current folder.")
    return importlib.import_module(source.stem)


def code_of(checkpoint: dict[str, Any]) -> list[str]:
    return importlib.import_module(checkpoint["script"]).code_of(checkpoint)


def other_code(script: ModuleType, checkpoint: dict[str, Any]) -> str:
    """The name of the script's code, unless that is what trained the run. Any two of our releases count as one."""
    stock = importlib.import_module(checkpoint["script"])
    if hasattr(script, "code_name"):
        name = script.code_name()
    else:  # a copy of an earlier release
        name = stock.code_name(getattr(script, "SOURCE_CHECKSUM", stock.RELEASES[0]))
    return "" if name == code_of(checkpoint)[-1] else name


def acting_part(agent: Any) -> Any:
    """The network that acts in a test: the agent or, if it teaches one, its student."""
    return getattr(agent, "student", agent)
