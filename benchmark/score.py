"""Scores a policy from any library on our suites, as a results.json that the report reads."""

import dataclasses
import importlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from .common import FORMAT, GAMES, RunError, add_record, derive_seed, locked, log_record, write_results
from .evaluate import read_results
from .names import identity

Act = Callable[[np.ndarray], Any]
TEST_SETTINGS = (
    *("image_size", "frame_stack", "action_repeat", "episode_length", "fast_render", "distribution_mode"),
    *("num_levels", "from_pixels", "obs_key", "env_kwargs"),
)


def checked(act: Act, size: int, discrete: bool) -> Act:
    """`act`, which stops at an answer that is not one valid action for each observation."""

    def call(frames: np.ndarray) -> np.ndarray:
        answer = act(frames)
        if isinstance(answer, tuple) and np.ndim(answer[0]) > (0 if discrete else 1):
            raise RunError("the policy gave a tuple. Give its actions alone, as in lambda obs: model.predict(obs)[0].")
        actions = np.asarray(answer)
        shape = (len(frames),) if discrete else (len(frames), size)
        if actions.shape != shape:
            raise RunError(
                f"for observations of shape {frames.shape} the policy must give {shape}, not {actions.shape}."
            )
        if not (np.isin(actions, range(size)) if discrete else np.abs(actions) <= 1 + 1e-6).all():
            raise RunError(
                f"actions must lie in {range(size) if discrete else '[-1, 1]'}, but it gave {actions.tolist()}."
            )
        return actions

    return call


def storable(value: Any) -> Any:
    """A path as text, and a NumPy number as Python's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def whole(name: str, value: float) -> int:
    if not float(value).is_integer():
        raise RunError(f"{name} must be a whole number, but it is {value}.")
    return int(value)


def score(
    act: Act,
    run_dir: str | Path,
    *,
    name: str,
    env_id: str,
    suites: Sequence[str],
    steps: float,
    seed: int = 1,
    episodes: int = 100,
    reset: Callable[[], object] | None = None,
    discrete: bool = False,
    **settings: Any,
) -> dict[str, list[float]]:
    """Plays `episodes` on each suite, and returns their returns. They replace that suite's in `run_dir`/results.json.

    `act` maps a batch of observations to a batch of actions, as our agents' does. With `reset`, it plays one episode
    at a time, and `reset` is called before each. `name` is its column in the report, and `steps` the agent steps that
    it trained for. `discrete` marks a Gymnasium id with discrete actions. `settings` are a script's, like `image_size`.
    """
    steps, seed, episodes = whole("steps", steps), whole("seed", seed), whole("episodes", episodes)
    settings = {key: storable(value) for key, value in settings.items()}
    discrete = discrete or identity(env_id) in GAMES
    script: Any = importlib.import_module("ppo_procgen_baselines" if discrete else "sac_dmc_baselines")
    given = {"env_id": env_id, "exp_name": name, "seed": seed, "total_timesteps": steps, "eval_episodes": episodes}
    given |= {"eval_suites": (suites,) if isinstance(suites, str) else tuple(suites)}
    try:
        args = script.make_args(**given, **({} if discrete else {"num_convs": 1}) | settings)
        size = script.check_suites(args)[1]
    except script.RunError as error:
        raise RunError(error) from error

    shown = {*given, *settings, *TEST_SETTINGS} - {"eval_suites", "eval_episodes", "data_dir"}
    stored = {key: value for key, value in dataclasses.asdict(args).items() if key in shown}
    results: dict[str, Any] = {"format": FORMAT, "script": "ppo_outside" if discrete else "outside", "algo": name}
    results |= {"env_id": args.env_id, "seed": seed, "global_step": steps, "args": stored}
    results |= {"data": {"training": None, "eval": {}}, "eval": {}, "successes": {}}
    folder = Path(run_dir).expanduser()

    def current() -> dict[str, Any]:
        earlier = read_results(folder)
        if (folder / "checkpoint.pt").exists() or (earlier and earlier["args"] != json.loads(json.dumps(stored))):
            raise RunError(f"{folder} holds another run. Choose a folder for each policy and seed.")
        return earlier or results

    current()
    agent = SimpleNamespace(act=checked(act, size, discrete), batched=True)
    if reset:
        agent.for_episode = lambda: (reset(), agent)[1]
    returns = {}
    for suite in args.eval_suites:
        record = script.evaluate(agent, args, suite, episodes, derive_seed(seed, suite, steps))
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, wait=True):  # another call may be adding a suite too
            results = current()
            add_record(results, record, force=True)
            log_record(folder, {"step": steps, **record})
            write_results(folder, results)
        returns[suite] = record["returns"]
    return returns
