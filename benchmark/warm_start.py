"""Makes a run that goes on from an exported PPO agent, at its step.

    python -m benchmark.warm_start --agent agents/mine --run-dir runs/more
    python ppo_procgen_sar.py --resume --run-dir runs/more --total-timesteps 30000000

Adam starts afresh, and the run's results say so. The scale of the rewards and other players, such as SAR's generator,
carry over only from an export made with --for-warm-start.
"""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch
import tyro

from . import scripts
from .common import RunError, exit_on_error
from .trial import quiet


@dataclasses.dataclass
class Args:
    """Start a run from exported weights."""

    agent: Path
    """the folder of an exported agent, or one under a run's weights/"""
    run_dir: Path
    """a new folder, for --resume to go on in"""


def warm_start(args: Args) -> None:
    folder, run_dir = scripts.run_folder(args.agent), args.run_dir.expanduser().absolute()
    stored = scripts.open_checkpoint(folder)
    if not stored["script"].startswith("ppo_"):
        raise RunError(f"{folder} is a SAC agent. It has no critic, and a new one would undo its policy.")
    script = scripts.script_of(stored, folder)
    here = {"run_dir": str(run_dir), "resume": False, "track": False, "compile": False}
    settings = script.Args(**script.read_checkpoint(folder)["args"] | here)
    torch.manual_seed(settings.seed)
    learner = script.make_learner(settings, *stored["spaces"])
    normalizer = script.RewardNormalizer(settings.num_envs, settings.reward_gamma)
    learner.agent.load_state_dict(script.load_agent(folder).state_dict())
    if "learner" in (state := stored["state"]):
        learner.load_state_dict(state["learner"])
        normalizer.load_state_dict(state["normalizer"])
    elif others := [name for name in learner.players if name != "agent"]:
        print(f"warning: {folder} has no {' or '.join(others)}. A new one can set the agent back.")
    if run_dir.exists() and any(run_dir.iterdir()):
        raise RunError(f"{run_dir} is taken. Choose another --run-dir.")
    with quiet(), script.Run(settings, learner, stored["spaces"], normalizer=normalizer) as run:
        run.step = stored["global_step"]
        run.code = [*scripts.code_of(stored), f"warm start at {run.step}"]
        run.save()
    command = shlex.join(["python", script.SOURCE.name, "--resume", "--run-dir", str(run_dir)])
    print(f"The run is at step {run.step}. To go on: {command} --total-timesteps N")


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_error():
        warm_start(tyro.cli(Args, args=argv))


if __name__ == "__main__":
    main()
