"""The short editions in docs/short/, set up to be timed a round at a time beside the scripts."""

import dataclasses
import time
from collections import Counter
from types import ModuleType
from typing import Any

from . import scripts
from .common import RunError, synchronize


def load(name: str) -> ModuleType:
    if not (path := scripts.ROOT / f"docs/short/{name}.py").is_file():
        raise RunError("the short editions come with a checkout, and not with an installed package.")
    return scripts.load_script(path)


class ShortTrial:
    """Like `Trial`, for the edition of `script`, with those of the script's settings that it has."""

    def __init__(self, script: ModuleType, args: Any) -> None:
        self.args, self.seconds = args, Counter[str]()
        self.ppo, method = script.SCRIPT.startswith("ppo_"), script.SCRIPT[-3:]
        short = load(f"{script.SCRIPT[:3]}_{method}")
        own = short.Args(**{field.name: getattr(args, field.name) for field in dataclasses.fields(short.Args)})
        if self.ppo:
            self.learner, self.scale = short.SAR(own), short.RewardScaler(own)
            self.games = short.Games(own.env_id, own.num_envs, range(own.num_levels), own.seed)
        else:
            self.task = short.Task(own, own.seed)
            self.learner = getattr(short, method.upper())(own, self.task.action_dim)
            self.replay = short.Replay(own, self.task)

    def round(self, steps: int = 1) -> None:
        if self.ppo:
            self.update(self.learner.learn, self.learner.collect(self.games, self.scale))
            return
        for _ in range(steps):
            if self.replay.count % self.task.length == 0:
                self.task.reset()
            self.replay.play(self.task, self.learner.act(self.task, explore=True))
            self.update(lambda count: self.learner.update(*self.replay.sample(count)), self.args.batch_size)

    def update(self, learn: Any, data: Any) -> None:
        start = time.perf_counter()
        learn(data)
        synchronize()
        self.seconds["updating"] += time.perf_counter() - start  # type: ignore[assignment]

    def close(self) -> None:
        """Its simulators close when they are collected."""
