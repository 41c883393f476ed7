"""Records an episode at a size that suits a talk, for `benchmark.evaluate --capture-video`."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from types import ModuleType
from typing import Any

import av
import cv2
import numpy as np


def film(agent: Any, script: ModuleType, settings: Any, suite: str, seed: int, height: int) -> Iterator[np.ndarray]:
    """The first episode of the test with this seed, as RGB frames."""
    policy = agent.for_episode() if hasattr(agent, "for_episode") else agent
    with script.own_random_stream(seed):
        play = ppo_frames if script.SCRIPT.startswith("ppo_") else sac_frames
        for frame in play(policy, script, settings, suite, seed, height):
            rgb = frame[..., [-1] * 3 if frame.shape[2] % 3 else [-3, -2, -1]]
            size = 2 * round(height * rgb.shape[1] / rgb.shape[0] / 2), height // 2 * 2  # H.264 needs even sides
            yield cv2.resize(np.ascontiguousarray(rgb), size, interpolation=cv2.INTER_NEAREST)


def ppo_frames(policy: Any, script: ModuleType, settings: Any, suite: str, seed: int, _: int) -> Iterator[np.ndarray]:
    with closing(script.make_envs(settings, suite, 1, seed, settings.eval_max_steps)) as envs:
        step = envs.reset()
        while True:
            yield step.obs[0]
            if (step := envs.step(policy.act(step.obs))).done[0]:
                return


def sac_frames(
    policy: Any, script: ModuleType, settings: Any, suite: str, seed: int, height: int
) -> Iterator[np.ndarray]:
    """The agent sees its own small frames. One of our suites is then rendered again, large, from the same actions."""
    actions, ours = list[np.ndarray](), not script.is_gym_id(suite)
    with script.make_env(settings, suite) as env:
        obs, done = script.begin_episode(env, seed, 0), False
        while not done and len(actions) < max(settings.eval_max_steps, settings.episode_length):
            yield from [] if ours else [env.frames[-1].transpose(1, 2, 0)]
            actions.append(policy.act(obs[None])[0])
            obs, _, terminated, truncated, _ = env.step(actions[-1])
            done = terminated or truncated
    if ours:
        with script.make_env(dataclasses.replace(settings, image_size=height, augmentation="none"), suite) as env:
            script.begin_episode(env, seed, 0)
            for action in actions:
                yield env.frames[-1].transpose(1, 2, 0)
                env.step(action)


def write(folder: Path, name: str, frames: Iterator[np.ndarray]) -> Path:
    """H.264, which slide programs play, a frame at a time."""
    folder.mkdir(exist_ok=True)
    path = folder / (re.sub(r"[^\w.-]", "_", name) + ".mp4")
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=20, options={"crf": "18", "preset": "fast"})
        for index, frame in enumerate(frames):
            if not index:
                stream.height, stream.width = frame.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())
    return path
