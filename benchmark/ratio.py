"""Measures how far style mixing alone moves PPO's probability ratio, which is 1 before any step without it.

python -m benchmark.ratio --run-dir runs/starpilot
"""

import dataclasses
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

import ppo_procgen_sar as sar

from . import analysis, scripts
from .common import exit_on_error

TERMS = ("clipfrac", "approx_kl", "policy_loss")


@dataclasses.dataclass
class Args:
    """Put a trained agent into SAR's learner, collect a rollout, and compute PPO's terms on it without any step."""

    run_dir: Path
    """the folder of a run of either PPO script"""
    steps: int = 32
    """steps of each environment in the rollout, which follows two more to spread the episodes out"""
    seed: int = 1
    """chooses the levels, the actions and the mixes"""


@torch.no_grad()
def terms_before_a_step(run: analysis.Trained, args: Args, mix_styles: bool) -> dict[str, float]:
    torch.manual_seed(args.seed)
    shared = {field.name for field in dataclasses.fields(sar.Args)} & vars(run.settings).keys()
    own: dict[str, Any] = {"mix_styles": mix_styles, "num_steps": args.steps, "augmentation": "none", "cuda": False}
    own |= {"compile": False, "amp": False, "adv_start_step": 1}  # the adversarial branch has no part in the ratio
    settings = sar.Args(**{name: getattr(run.settings, name) for name in shared} | own)
    learner = sar.make_learner(settings, *scripts.open_checkpoint(scripts.run_folder(args.run_dir))["spaces"])
    learner.agent.load_state_dict(run.agent.state_dict())
    with closing(sar.make_envs(settings, analysis.ppo_suite(settings, "train"), settings.num_envs, args.seed)) as envs:
        collector = sar.Collector(learner, envs, sar.RewardNormalizer(settings.num_envs, settings.reward_gamma))
        rollout = [collector.collect()[0] for _ in range(3)][-1]
    logs = [learner.losses(rollout.take(chunk))[1] for chunk in learner.chunks(torch.randperm(len(rollout.obs)))]
    return {term: float(np.mean([log[term] for log in logs])) for term in TERMS}


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    with exit_on_error():
        sar.check_ranges(args, positive=("steps",), fractions=())  # type: ignore[arg-type]
        run = analysis.load_run(args.run_dir, "ppo_")
        for label, mix_styles in ("Without mixing", False), ("With mixing", True):
            terms = terms_before_a_step(run, args, mix_styles)
            print(f"{label}:", ", ".join(f"{term} {round(value, 4) + 0:.4f}" for term, value in terms.items()))


if __name__ == "__main__":
    main()
