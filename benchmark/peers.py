"""Times our training beside other people's code, in turns, in one process.

    python -m benchmark.peers --cleanrl ~/cleanrl --sar ~/style-agnostic-RL
    python -m benchmark.peers --dmcgb ~/dmcontrol-generalization-benchmark

Each folder is a checkout, whose code this runs unedited. Both sides play in our simulators, and neither tests.
Their reward normalisers and episode monitors are left out, and they share our allocator's settings. Both favour them.
"""

import contextlib
import dataclasses
import functools
import importlib
import os
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
import tyro
from tabulate import tabulate

import ppo_procgen_sar

from . import speed
from .common import RunError, exit_on_error
from .trial import Trial, quiet, synchronize


@dataclasses.dataclass
class Args:
    """Time our training beside other people's. Give any of the three checkouts."""

    cleanrl: Path | None = None
    """vwxyzjn/cleanrl, for its PPO on starpilot"""
    sar: Path | None = None
    """POSTECH-CVLab/style-agnostic-RL, for its SAR on starpilot"""
    dmcgb: Path | None = None
    """nicklashansen/dmcontrol-generalization-benchmark, for its SVEA on walker-walk; it needs kornia"""
    rounds: int = 3
    """timed rounds, after one that warms up"""
    minibatches: int = 1
    """Procgen: minibatches in a rollout, which is a round; the papers have 8"""
    updates: int = 2
    """control: steps in a round, each with its update"""
    batch_size: int = 0
    """the size of a minibatch (a multiple of 64 on Procgen); by default the papers'"""
    flags: str = ""
    """more flags for our scripts, as in --flags='--no-amp'"""


class Finished(BaseException):
    """Ends their loop."""


class Turns:
    """Their loop calls `step` once in each of its steps. After each round of theirs, ours take a turn."""

    def __init__(self, ours: dict[str, Callable[[], object]], steps: int, rounds: int) -> None:
        self.ours, self.steps, self.rounds = ours, steps, rounds
        self.seconds: dict[str, list[float]] = {name: [] for name in ("theirs", *ours)}
        self.count, self.start = 0, 0.0

    def step(self) -> None:
        done, into_round = divmod(self.count, self.steps)
        self.count += 1
        if into_round:
            return
        synchronize()
        if done > 1:
            self.seconds["theirs"].append(time.perf_counter() - self.start)
            for name, work in self.ours.items():
                self.seconds[name].append(speed.seconds(work))
        if done > self.rounds:
            raise Finished
        self.start = time.perf_counter()


class Games:
    """Our starpilot, with as much of the interface of `procgen.ProcgenEnv` as the two scripts use."""

    def __init__(self, turns: Turns, num_envs: int) -> None:
        self.turns = turns
        self.envs = ppo_procgen_sar.make_envs(ppo_procgen_sar.make_args(), "train", num_envs, 0)
        self.observation_space = gym.spaces.Dict(rgb=gym.spaces.Box(0, 255, self.envs.obs_shape, np.uint8))
        self.action_space: gym.Space = gym.spaces.Discrete(self.envs.num_actions)

    def reset(self) -> np.ndarray:
        return self.envs.reset().obs

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        self.turns.step()
        step = self.envs.step(actions)
        return step.obs, step.reward, step.done, [{}] * len(actions)

    def step_async(self, actions: np.ndarray) -> None:
        self.step_wait = functools.partial(self.step, actions)


class VecEnvWrapper:
    """The base class of that name in OpenAI Baselines."""

    def __init__(self, venv: Games) -> None:
        self.venv = venv
        self.observation_space, self.action_space = venv.observation_space["rgb"], venv.action_space

    def step(self: Any, actions: torch.Tensor) -> tuple:
        self.step_async(actions)
        return self.step_wait()


def unwrapped(venv: Games, *_: Any, **__: Any) -> Games:
    return venv


@contextlib.contextmanager
def inside(folder: Path, argv: list[str], absent: dict[str, Any]) -> Iterator[None]:
    """Their modules import, `absent` stands for packages that they need, and what they write is thrown away."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(sys, argv=["", *argv], path=[str(folder), *sys.path]))
        stack.enter_context(mock.patch.object(torch, "set_num_threads"))  # both sides keep all the cores
        stack.enter_context(quiet())
        stack.enter_context(contextlib.suppress(Finished))
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(os.chdir, os.getcwd())
        os.chdir(scratch)
        for name, module in absent.items():
            if name in sys.modules:
                stack.callback(sys.modules.update, {name: sys.modules[name]})
            stack.callback(sys.modules.pop, name)
            sys.modules[name] = module
        yield


def train_cleanrl(path: Path, turns: Turns, ours: Trial) -> None:
    wrappers = "TransformObservation", "RecordEpisodeStatistics", "NormalizeReward", "TransformReward"
    old_gym = mock.Mock(spaces=gym.spaces, wrappers=mock.Mock(**dict.fromkeys(wrappers, unwrapped)))
    games = Games(turns, ours.args.num_envs)
    argv = f"--num-steps {ours.args.num_steps} --num-minibatches {ours.args.num_minibatches}".split()
    with inside(path.parent, argv, {"gym": old_gym, "procgen": mock.Mock(ProcgenEnv=lambda **_: games)}):
        runpy.run_path(str(path), run_name="__main__")


def train_sar(path: Path, turns: Turns, ours: Trial) -> None:
    games = Games(turns, ours.args.num_envs)
    wrappers = dict.fromkeys(["VecExtractDictObs", "VecMonitor", "VecNormalize"], unwrapped)
    absent: dict[str, Any] = {name: mock.Mock() for name in ("baselines", "baselines.common", "kornia", "test")}
    absent["baselines.common.vec_env"] = mock.Mock(VecEnvWrapper=VecEnvWrapper, **wrappers)
    absent |= {"gym": gym, "gym.spaces.box": gym.spaces, "procgen": mock.Mock(ProcgenEnv=lambda **_: games)}
    argv = f"--num_steps {ours.args.num_steps} --num_mini_batch {ours.args.num_minibatches} --save_dir=".split()
    with inside(path.parent, argv, absent):
        runpy.run_path(str(path), run_name="__main__")


def train_dmcgb(path: Path, turns: Turns, ours: Trial) -> None:
    """Their agent and their buffer, in a loop like that of their train.py, which refuses a CPU."""
    argv = f"--algorithm svea --seed 1 --batch_size {ours.args.batch_size}".split()
    absent = {name: mock.Mock() for name in ("torchvision", "torchvision.transforms", "torchvision.datasets")}
    with (
        inside(path.parent, argv, absent),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor.to(ours.learner.device)),
        mock.patch.object(torch.nn.Module, "cuda", lambda module: module.to(ours.learner.device)),
        ours.script.make_env(ours.args, "clean") as env,
    ):
        settings = importlib.import_module("arguments").parse_args()
        shapes = env.observation_space.shape, env.action_space.shape
        agent = importlib.import_module("algorithms.factory").make_agent(*shapes, settings)
        replay = importlib.import_module("utils").ReplayBuffer(*shapes, 1000, settings.batch_size)
        obs = env.reset(seed=0)[0]
        while True:
            turns.step()
            action = agent.sample_action(obs)
            next_obs, reward, _, truncated, _ = env.step(action)
            replay.add(obs, action, reward, next_obs, False)
            agent.update(replay, None, turns.count)
            obs = env.reset()[0] if truncated else next_obs


# For each flag: the file to run, how, its title, and the algorithms of ours to set beside it.
PEERS: dict[str, tuple[str, Callable[[Path, Turns, Trial], None], str, tuple[str, ...]]] = {
    "cleanrl": ("cleanrl/ppo_procgen.py", train_cleanrl, "CleanRL's PPO", ("ppo", "sar")),
    "sar": ("train.py", train_sar, "The SAR authors'", ("sar",)),
    "dmcgb": ("src/train.py", train_dmcgb, "The Generalization Benchmark's SVEA", ("svea",)),
}


def measure(args: Args, paths: dict[str, Path]) -> list[tuple]:
    trials: dict[str, Trial] = {}
    for name in dict.fromkeys(name for peer in paths for name in PEERS[peer][3]):
        sizes = speed.Args("control" if name == "svea" else "procgen", minibatches=args.minibatches, preset="ear")
        sizes = dataclasses.replace(sizes, updates=args.updates, batch_size=args.batch_size, flags=args.flags)
        trials[name] = speed.warm_trial(sizes, name)
    learner = next(iter(trials.values())).learner
    print(f"{learner.device}, ours in {learner.dtype}, {torch.get_num_threads()} threads, {args.rounds} rounds.\n")
    rows = []
    for peer, path in paths.items():
        _, train, title, names = PEERS[peer]
        first = trials[names[0]]
        steps, envs = (args.updates, 1) if peer == "dmcgb" else (first.args.num_steps, first.args.num_envs)
        turns = Turns({name: functools.partial(trials[name].round, steps) for name in names}, steps, args.rounds)
        try:
            train(path, turns, first)
        except ModuleNotFoundError as error:
            raise RunError(f"{path} needs {error.name}. Install it with pip.") from error
        for name in names:
            ours, theirs = turns.seconds[name], turns.seconds["theirs"]
            ratios = np.divide(theirs, ours)
            rates = [steps * envs / statistics.median(seconds) for seconds in (ours, theirs)]
            rows.append((name, title, *rates, np.median(ratios), ratios.min(), ratios.max()))
    for trial in trials.values():
        trial.close()
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    folders = {peer: folder for peer in PEERS if (folder := getattr(args, peer))}
    paths = {peer: folder.expanduser().resolve() / PEERS[peer][0] for peer, folder in folders.items()}
    with exit_on_error():
        if not paths:
            raise RunError("give a checkout as --cleanrl, --sar or --dmcgb.")
        if min(args.rounds, args.minibatches, args.updates) < 1:
            raise RunError("--rounds, --minibatches and --updates must be above 0.")
        for peer, path in paths.items():
            if not path.is_file():
                raise RunError(f"--{peer} must be the top folder of that checkout, but there is no {path}.")
        headers = "ours", "theirs", "our steps/s", "their steps/s", "our speed / theirs", "least", "most"
        print(tabulate(measure(args, paths), headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
