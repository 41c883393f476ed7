"""Any of the algorithms, set up as its script's `train` does, and then trained a round at a time."""

import contextlib
import io
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import cv2
import gymnasium as gym
import numpy as np
import torch

import ppo_procgen_baselines
import ppo_procgen_sar
import sac_dmc_baselines
import sac_dmc_ear
import sac_dmc_sar

from .common import synchronize as synchronize

# Each algorithm's script, and the flags that choose it.
ALGORITHMS: dict[str, tuple[ModuleType, list[str]]] = {
    **{name: (ppo_procgen_baselines, ["--algo", name]) for name in ppo_procgen_baselines.ALGORITHMS},
    "sar_ppo": (ppo_procgen_sar, []),
    **{name: (sac_dmc_baselines, ["--algo", name]) for name in sac_dmc_baselines.ALGORITHMS},
    "sar_sac": (sac_dmc_sar, []),
    "ear": (sac_dmc_ear, []),
    "recipe": (sac_dmc_ear, ["--recipe"]),
}


def is_ppo(script: ModuleType) -> bool:
    return script.SCRIPT.startswith("ppo_")


def algorithms_of(copy: ModuleType) -> dict[str, tuple[ModuleType, list[str]]]:
    """`ALGORITHMS`, for an edited copy of a script. A copy of the baselines may have added some."""
    if hasattr(copy, "ALGORITHMS"):
        return {name: (copy, ["--algo", name]) for name in copy.ALGORITHMS}
    return {name: (copy, flags) for name, (script, flags) in ALGORITHMS.items() if script.SCRIPT == copy.SCRIPT}


class Discs(gym.Env):
    """Coloured discs that drift. It takes the place of a simulator that is not installed, and teaches nothing."""

    def __init__(self, size: int = 64, discrete: bool = True, length: int = 20) -> None:
        self.size, self.length = size, length
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(15) if discrete else gym.spaces.Box(-1, 1, (6,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.time, self.places = 0, self.np_random.random((6, 2))
        self.colors = self.np_random.integers(256, size=(7, 3))
        return self.step(None)[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.time, self.places = self.time + 1, (self.places + self.np_random.normal(0, 0.05, (6, 2))) % 1
        frame = np.full((self.size, self.size, 3), self.colors[-1], np.uint8)
        for place, color in zip(self.places, self.colors, strict=False):
            cv2.circle(frame, (self.size * place).astype(int).tolist(), self.size // 8, color.tolist(), -1)
        return frame, float(self.places[0, 0]), self.time > self.length, False, {}


gym.register("benchmark/Discs-v0", f"{__name__}:Discs")


@contextlib.contextmanager
def without_simulator(script: Any) -> Iterator[None]:
    def games(args: Any, suite: str, count: int, seed: int) -> Any:
        return script.GymEnvs("benchmark/Discs-v0", count, seed)

    def control(args: Any, suite: str) -> Discs:
        return Discs(script.frame_size(args), discrete=False, length=args.episode_length // args.action_repeat)

    patches: Any = {"make_games": games} if is_ppo(script) else {"make_control": control, "canonical_env_id": str}
    with mock.patch.multiple(script, **patches):
        yield


def quiet() -> contextlib.AbstractContextManager:
    return contextlib.redirect_stdout(io.StringIO())


class Trial:
    """`seconds` has the time of each phase, once `time_phases` has been called."""

    def __init__(self, script: Any, args: Any, make_learner: Callable[..., Any] | None = None) -> None:
        self.script, self.args, self.seconds = script, args, Counter[str]()
        torch.manual_seed(args.seed)
        with quiet():
            self.spaces = script.check_suites(args)
            self.learner = learner = (make_learner or script.make_learner)(args, *self.spaces)
            if is_ppo(script):
                self.env = script.make_envs(args, "train", args.num_envs, 0)
                normalizer = script.RewardNormalizer(args.num_envs, args.reward_gamma)
                self.collector, self.close = script.Collector(learner, self.env, normalizer), self.env.close
                return
            learner.load_data()
        self.replay, run = script.Replay(args, self.spaces, learner.device), script.Run(args, learner, self.spaces)
        run.log_returns = run.save_if_due = self.replay.write_last_segment = lambda *_: None  # nothing is written
        self.collector, learner.random_steps = script.Collector(learner, self.replay, run), 32
        self.env, self.close = self.collector.env, self.collector.close
        for _ in range(learner.random_steps):
            self.collector.step()

    def round(self, steps: int = 1) -> None:
        """A rollout with its update, or `steps` of SAC, each with its update."""
        if is_ppo(self.script):
            self.learner.update(self.collector.collect()[0], 0)
            return
        for _ in range(steps):
            self.collector.look_ahead()
            self.learner.update(self.replay)
            self.collector.step()

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            if phase in ("acting", "updating"):
                synchronize()
            self.seconds[phase] += time.perf_counter() - start  # type: ignore[assignment]
            return result

        return call

    def time_phases(self) -> None:
        """Stepping includes rendering. On CUDA, each phase now waits for the device."""
        learner, env = self.learner, self.env
        learner.update, env.step = self.timed("updating", learner.update), self.timed("stepping", env.step)
        if is_ppo(self.script):
            learner.fast_act = self.timed("acting", learner.fast_act)
        else:
            learner.agent.act = self.timed("acting", learner.agent.act)
            env.unwrapped.frame = self.timed("rendering", env.unwrapped.frame)


def require_known(names: Sequence[str], known: Sequence[str]) -> None:
    if unknown := set(names) - set(known):
        sys.exit(f"error: unknown rows {sorted(unknown)}. Choose from {list(known)}.")
