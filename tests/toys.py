"""Pixel tasks that a correct learner solves in seconds. The scripts open them as `toys:Name-v0`."""

import functools
import os
import time

import gymnasium as gym
import numpy as np


class Side(gym.Env):
    """A bright patch is on the left or on the right. Pointing at it pays 1. An episode has 8 steps."""

    def __init__(self, continuous=False, shape=(16, 16, 3), reward=None):
        self.continuous, self.shape, self.reward = continuous, shape, reward
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gym.spaces.Box(2, 6, (1,), np.float32) if continuous else gym.spaces.Discrete(2, start=3)

    def look(self):
        self.side = int(self.np_random.integers(2))
        picture = np.full((16, 16), 40, np.uint8)
        picture[4:12, 2 + 8 * self.side : 6 + 8 * self.side] = 255
        return np.broadcast_to(picture[..., None] if self.shape[-1] == 3 else picture, self.shape).copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        hit = (action[0] > 4 if self.continuous else action == 4) == self.side
        return self.look(), self.reward or float(hit), False, False, {"success": hit}


class Clock(gym.Env):
    """Its frames show the time. It pays 1 for each step and ends after `end` steps."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def __init__(self, end=None, continuous=False):
        self.end = end
        self.action_space = gym.spaces.Box(-1, 1, (1,), np.float32) if continuous else gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((16, 16, 3), np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.full((16, 16, 3), 50 * self.time, np.uint8), 1.0, self.time == self.end, False, {}


class Faulty(Side):
    """Goes wrong as $FAULT says: at a copy's 41st step or, with `in_tests`, at its third."""

    def __init__(self, continuous=False, in_tests=False):
        super().__init__(continuous)
        self.left = 3 if in_tests else 41

    def step(self, action):
        frame, reward, *rest = super().step(action)
        self.left -= 1
        fault = os.environ.get("FAULT", "") * (self.left == 0)
        if fault.startswith("hang"):
            print("stuck", flush=True)
            sum(range(10**15)) if fault == "hang in C" else time.sleep(1000)
        if fault == "raise":
            raise ZeroDivisionError("no floor")
        frames = {"floats": frame / 255, "int64": frame.astype(int), "shape": frame[1:], "no frame": None}
        rewards = {"nan": np.nan, "huge": 1e39, "no reward": None, "two rewards": np.ones(2)}
        return frames.get(fault, frame), rewards.get(fault, reward), *rest


def stacked(continuous):
    return gym.wrappers.FrameStackObservation(Side(continuous), 3)


def in_a_dict(continuous):
    space = gym.spaces.Dict({"camera": gym.spaces.Box(-1, 1, (16, 16, 3)), "speed": gym.spaces.Discrete(2)})
    return gym.wrappers.TransformObservation(Side(continuous), lambda x: {"camera": x / 127.5 - 1, "speed": 0}, space)


def many_choices():
    return gym.wrappers.TransformAction(Side(), sum, gym.spaces.MultiDiscrete([2, 2]))


gym.register("ManyChoices-v0", many_choices)
for prefix, continuous in ("", False), ("Box", True):
    for name, settings in {
        "Side": {},
        "Gray": {"shape": (16, 16)},
        "Planes": {"shape": (4, 16, 16)},
    }.items():
        gym.register(f"{prefix}{name}-v0", Side, max_episode_steps=8, kwargs={"continuous": continuous, **settings})
    gym.register(f"{prefix}Limited-v0", Clock, max_episode_steps=3, kwargs={"continuous": continuous})
    gym.register(f"{prefix}Ending-v0", Clock, kwargs={"end": 3, "continuous": continuous})
    gym.register(f"{prefix}Endless-v0", Side, kwargs={"continuous": continuous, "reward": 1.0})
    for name, make in {"Faulty": Faulty, "Stacked": stacked, "Dict": in_a_dict}.items():
        gym.register(f"{prefix}{name}-v0", make, max_episode_steps=8, kwargs={"continuous": continuous})
    gym.register(
        f"{prefix}FaultyTest-v0", Faulty, max_episode_steps=8, kwargs={"continuous": continuous, "in_tests": True}
    )


class Custom(gym.Env):
    """Its frames are what `draw` makes of the environment, in the space given."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, space, draw):
        self.observation_space, self.draw, self.own = space, draw, np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(self), {}

    def step(self, action):
        return self.draw(self), float(np.random.rand()), False, False, {}


def with_depth(_):
    return np.tile(np.float32([0.2, 0.4, 1, 250]), (8, 8, 1)) * np.eye(8, dtype=np.float32)[..., None]


PIXELS = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)
for name, (space, draw) in {
    "Global": (PIXELS, lambda _: np.random.randint(256, size=(8, 8, 3), dtype=np.uint8)),
    "Unseeded": (PIXELS, lambda env: env.own.integers(256, size=(8, 8, 3), dtype=np.uint8)),
    "Depth": (gym.spaces.Box(0, np.tile(np.float32([1, 1, 1, 1000]), (8, 8, 1))), with_depth),
    "LooseDepth": (gym.spaces.Box(0, 1000, (8, 8, 4)), with_depth),
    "Deep": (gym.spaces.Box(0, 255, (7, 7, 20), np.uint8), lambda _: np.zeros((7, 7, 20), np.uint8)),
    "Odd": (gym.spaces.Box(0, 255, (7, 9, 20), np.uint8), lambda _: np.zeros((7, 9, 20), np.uint8)),
}.items():
    gym.register(f"{name}-v0", functools.partial(Custom, space, draw), max_episode_steps=4)
