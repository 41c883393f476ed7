"""Plays the recipe's student and the agent that taught it, on the same episodes.

python -m benchmark.teacher --run-dir benchmark/agents/finger_recipe
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import tyro

import sac_dmc_baselines as sac
import sac_dmc_ear as ear

from . import analysis
from .common import RunError, exit_on_error


@dataclasses.dataclass
class Args:
    """Measure what a student gives up against its teacher, and what it gains."""

    run_dir: Path
    """the folder of a run or of an exported agent, from --recipe or --strong-augs"""
    suites: tuple[str, ...] = ()
    """where both play; by default the environment that they trained on"""
    episodes: int = 30
    """episodes per suite"""
    data_dir: Path | None = None
    """the suites' data; by default the run's own --data-dir"""
    seed: int = 1
    """chooses the episodes"""


def teacher_of(agent: Any) -> Any:
    """The same agent, acting with the networks that it explores with."""
    return SimpleNamespace(batched=True, act=functools.partial(ear.Agent.act, agent))


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    with exit_on_error():
        sac.check_ranges(args, positive=("episodes",), fractions=())  # type: ignore[arg-type]
        run = analysis.load_run(args.run_dir, "sac_dmc_ear", args.data_dir)
        if not hasattr(run.agent, "student"):
            raise RunError(f"{args.run_dir} has no student. Train with --recipe or --strong-augs.")
        for suite in args.suites or [sac.training_suite(run.settings)]:
            for name, player in ("Teacher", teacher_of(run.agent)), ("Student", run.agent):
                record = sac.evaluate(player, run.settings, suite, args.episodes, args.seed)
                label, mean = suite + " (stand-in)" * record["stand_in"], np.mean(record["returns"])
                print(f"{name}, {label}: return {mean:.1f} over {args.episodes} episodes", flush=True)


if __name__ == "__main__":
    main()
