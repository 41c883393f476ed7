"""What all the tools share. A tool must store, seed and fail as the scripts do, so much of it is a script's own."""

import contextlib
import fcntl
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ppo_procgen_sar import (
    FORMAT,
    GAMES,
    RunError,
    add_record,
    check_memory,
    check_ranges,
    checksum_of,
    derive_seed,
    flag,
    load_tensors,
    log_record,
    save_tensors,
    write_atomically,
)

__all__ = ["FORMAT", "GAMES", "RunError", "add_record", "check_memory", "check_ranges", "checksum_of", "derive_seed"]
__all__ += ["flag", "load_tensors", "log_record", "save_tensors", "write_atomically"]

SCRIPTS = ("ppo_procgen_sar", "ppo_procgen_baselines", "sac_dmc_sar", "sac_dmc_ear", "sac_dmc_baselines")
COPIES: list[ModuleType] = []  # the edited scripts that have been loaded


def run_errors() -> tuple[type[Exception], ...]:
    """Each script that has been loaded has a RunError of its own."""
    loaded = [*filter(None, map(sys.modules.get, SCRIPTS)), *COPIES]
    return OSError, *(script.RunError for script in loaded if hasattr(script, "RunError"))


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """A problem that the user can cure ends a tool with one line, and Ctrl-C with none."""
    try:
        yield
    except run_errors() as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


@contextlib.contextmanager
def locked(run_dir: Path, wait: bool = False) -> Iterator[None]:
    """The lock that a script holds while it trains."""
    with (run_dir / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"another process is using {run_dir}. Stop it, or wait for it.") from None
        yield


def write_results(run_dir: Path, results: dict[str, Any]) -> None:
    write_atomically(run_dir / "results.json", json.dumps(results).encode() + b"\n")


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
