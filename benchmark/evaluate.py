"""Tests the checkpoint of any script on any suite, without retraining.

    python -m benchmark.evaluate --run-dir runs/walker --suites color_hard distracting:{0.1,0.2,0.3}

Each test is added to the run's evaluations.jsonl and, once the run has finished, to its results.json.
"""

import dataclasses
import importlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from . import scripts, video
from .common import (
    GAMES,
    RunError,
    add_record,
    checksum_of,
    derive_seed,
    exit_on_error,
    locked,
    log_record,
    write_results,
)
from .runs import DAMAGE, final_records
from .scripts import SCRIPTS as SCRIPTS
from .scripts import open_checkpoint as open_checkpoint
from .scripts import run_errors as run_errors

Record = dict[str, Any]


@dataclasses.dataclass
class Args:
    """Test the checkpoint of any script on any suite. What the run already has is skipped."""

    run_dir: Path
    """the folder of a run"""
    suites: tuple[str, ...]
    """any of the suites, or Gymnasium ids"""
    episodes: int = 100
    """episodes per suite"""
    data_dir: Path | None = None
    """the control suites' data; by default the run's own --data-dir"""
    random: bool = False
    """also play a random policy under the run's settings, as the floor of its task"""
    cost: bool = False
    """also count the parameters and an update's arithmetic, and time a test on the first suite"""
    force: bool = False
    """test again what the run already has"""
    cuda: bool = True
    """use CUDA where there is one"""
    capture_video: bool = False
    """also record an episode of each suite under videos/, in H.264"""
    video_size: int = 720
    """the height of that video in pixels"""
    idle: bool = False
    """also play a policy that does nothing, as a second floor"""

    def __post_init__(self) -> None:
        self.run_dir, self.data_dir = scripts.run_folder(self.run_dir), self.data_dir and self.data_dir.expanduser()


class RandomAgent:
    """Uniform actions: one of `size`, or a point of [-1, 1] to that power."""

    batched = True

    def __init__(self, size: int, discrete: bool, seed: int) -> None:
        self.size, self.discrete, self.rng = size, discrete, np.random.default_rng(seed)

    def act(self, frames: np.ndarray) -> np.ndarray:
        if self.discrete:
            return self.rng.integers(self.size, size=len(frames))
        return self.rng.uniform(-1, 1, (len(frames), self.size)).astype(np.float32)


class IdleAgent:
    """Always the middle of each action's range or, in Procgen, the action that presses no key."""

    batched = True

    def __init__(self, size: int, discrete: bool) -> None:
        self.action = np.array(4) if discrete else np.zeros(size, np.float32)

    def act(self, frames: np.ndarray) -> np.ndarray:
        return np.stack([self.action] * len(frames))


def read_results(run_dir: Path) -> Record | None:
    path = run_dir / "results.json"
    if not path.exists():
        return None
    try:
        results = json.loads(path.read_bytes())
        _ = results["global_step"], results["args"]["total_timesteps"], list(final_records(results))
    except DAMAGE as error:
        raise RunError(f"{path} is damaged. Delete it, and --resume the run to write it again.") from error
    return results


def data_on_offer(args: Args) -> list[str]:
    """The data folders that a test could use now. A stand-in's test is repeated when they change."""
    folders = [path.name for path in args.data_dir.glob("[!.]*")] if args.data_dir else []
    return sorted(folders + ["DRAWERWORLD_TEXTURES"] * bool(os.environ.get("DRAWERWORLD_TEXTURES")))


def lacking(args: Args, records: Sequence[Record]) -> list[str]:
    """The suites for which none of `records` will do."""
    offer = data_on_offer(args)
    has_colors = "colors" in map(str.lower, offer)
    done = {
        record["suite"]
        for record in records
        if len(record["returns"]) >= args.episodes
        and np.isfinite(record["returns"]).all()
        and not (record["stand_in"] and set(offer) - set(record.get("data_on_offer", [])))
        and not ("drawn afresh" in record["definition"] and record["suite"].startswith("color_") and has_colors)
    }
    return [suite for suite in dict.fromkeys(args.suites) if args.force or suite not in done]


def plan(args: Args, results: Record) -> tuple[list[str], list[str], bool]:
    """For a finished run: the suites to play, those to play at random, and whether to measure the cost."""
    floors = lacking(args, list(results.get("random", {}).values())) if args.random else []
    cost = args.cost and (args.force or results.get("cost", {}).get("episodes") != args.episodes)
    return lacking(args, list(final_records(results))), floors, cost


def lacking_idle(args: Args, results: Record) -> list[str]:
    return lacking(args, list(results.get("idle", {}).values())) if args.idle else []


def read_records(path: Path) -> list[Record]:
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
    except ValueError as error:
        raise RunError(f"{path} is damaged. Remove the line that is not JSON.") from error


def settings_for(script: ModuleType, checkpoint: Record, args: Args) -> Any:
    """The run's settings as the Args of `script`."""
    stored = checkpoint["args"] | ({"data_dir": str(args.data_dir)} if args.data_dir else {})
    names = {field.name for field in dataclasses.fields(script.Args)}
    return script.Args(**{name: value for name, value in stored.items() if name in names})


def tester_of(checkpoint: Record, args: Args) -> tuple[ModuleType, Any]:
    """The script that has every suite of the run's family, and the run's settings as its Args."""
    name = checkpoint["script"]
    tester = importlib.import_module(name if name.startswith("ppo_") else "sac_dmc_baselines")
    return tester, settings_for(tester, checkpoint, args)


def tester_for(suite: str, script: ModuleType, checkpoint: Record, args: Args) -> tuple[ModuleType, Any]:
    """The run's own script, whose suites may have been edited, unless it lacks this one. The suite is opened once."""
    own = script, settings_for(script, checkpoint, args)
    for tester, settings in own, tester_of(checkpoint, args):
        settings.eval_suites = (suite,)
        try:
            if tester.check_suites(settings) != tuple(checkpoint["spaces"]):
                raise RunError(
                    f"{suite} does not have the frame shape and actions of this run, {checkpoint['spaces']}."
                )
            break
        except tester.RunError as error:
            if settings is not own[1] or not str(error).startswith("unknown suite"):
                raise
    return tester, settings


class FlopCounter(TorchDispatchMode):
    """torch's own formulas. Its FlopCounterMode also hooks each module, and fails on a slice taken under `no_grad`."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def blank_replay(script: ModuleType, settings: Any, spaces: Sequence[Any]) -> Any:
    replay = script.Replay(dataclasses.replace(settings, buffer_size=1000), spaces, torch.device("cpu"))
    obs = np.zeros(spaces[0], np.uint8)
    replay.add(obs, np.zeros(spaces[1]), 0, obs, terminated=False, first=True)
    return replay


def flops_per_update(script: ModuleType, learner: Any, spaces: Sequence[Any]) -> float:
    """The operations in convolutions and matrix products, averaged over one cycle of the actor."""
    cycle, replay = learner.args.policy_frequency, blank_replay(script, learner.args, spaces)
    learner.updates = 0  # after any stages that come before SAC's
    for module in learner.modules():
        if type(module).__name__ == "Places":  # its images may not be on this machine
            module.images = torch.zeros((1, 3, 1, 1), dtype=torch.uint8)
    with FlopCounter() as counter:
        for _ in range(cycle):
            learner.update(replay)
    return counter.total / cycle


def static_cost(script: ModuleType, checkpoint: Record, run_dir: Path) -> dict[str, float]:
    """Parameter counts, SAC's arithmetic, and PPO's median time for a rollout with its update, from the run's log."""
    settings = script.Args(**script.read_checkpoint(run_dir)["args"] | {"cuda": False, "compile": False})
    learner = script.make_learner(settings, *checkpoint["spaces"])
    trained = {parameter for player in learner.players.values() for parameter in player}
    cost: dict[str, float] = {
        "parameters": sum(parameter.numel() for parameter in trained),
        "acting_parameters": sum(parameter.numel() for parameter in scripts.acting_part(learner.agent).parameters()),
    }
    if checkpoint["script"].startswith("sac_"):
        cost["flops_per_update"] = flops_per_update(script, learner, checkpoint["spaces"])
    log = EventAccumulator(str(run_dir), {"scalars": 0}).Reload()
    if checkpoint["script"].startswith("ppo_") and "charts/SPS" in log.Tags()["scalars"]:
        gaps = np.diff([event.wall_time for event in log.Scalars("charts/SPS")])
        cost |= {"seconds_per_iteration": float(np.median(gaps))} if len(gaps) else {}
    return cost


def describes(stored: Record, checkpoint: Record) -> bool:
    """Whether a score, or results.json, was earned by the weights in the checkpoint. Format 1 can tell only by step."""
    checksums = {stored.get("weights"), checkpoint.get("weights")} - {None}
    return stored.get("step", stored.get("global_step")) == checkpoint["global_step"] and len(checksums) < 2


def evaluate_run(args: Args, checkpoint: Record) -> None:
    step, log, results = checkpoint["global_step"], args.run_dir / "evaluations.jsonl", read_results(args.run_dir)
    if results and describes(results, checkpoint):
        (suites, floors, cost), idle = plan(args, results), lacking_idle(args, results)
    elif args.random or args.idle or args.cost:
        raise RunError(f"--idle, --random and --cost need a finished run. Finish {args.run_dir} with --resume.")
    else:
        results, floors, idle, cost = None, [], [], False
        suites = lacking(args, [record for record in read_records(log) if describes(record, checkpoint)])
    discrete = checkpoint["script"].startswith("ppo_")
    if idle and discrete and checkpoint["env_id"] not in GAMES:
        raise RunError("--idle cannot tell which of a Gymnasium environment's discrete actions does nothing.")
    if not (suites or floors or idle or cost or args.capture_video):
        print(f"{args.run_dir} has all these tests at step {step}. --force repeats them.")
        return

    script = scripts.script_of(checkpoint, args.run_dir)
    agent = script.load_agent(args.run_dir, "cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    if other := scripts.other_code(script, checkpoint):
        print("warning: these scores are marked as another code's, and replace none of the run's own without --force.")
    filmed = args.suites if args.capture_video else ()
    needed = dict.fromkeys([*suites, *floors, *idle, *filmed, *args.suites[:cost]])
    testers = {suite: tester_for(suite, script, checkpoint, args) for suite in needed}

    def play(player: Any, suite: str, episodes: int = args.episodes) -> Record:
        tester, settings = testers[suite]
        record = tester.evaluate(player, settings, suite, episodes, derive_seed(checkpoint["seed"], suite, step))
        if record["stand_in"]:
            record["data_on_offer"] = data_on_offer(args)
        if other and player is agent:
            record["other_code"] = other
        return record

    def save(who: str, record: Record) -> None:
        if results:
            write_results(args.run_dir, results)
        label = record["suite"] + " (stand-in)" * record["stand_in"]
        print(f"{who}, {label}: return {np.mean(record['returns']):.2f} over {args.episodes} episodes", flush=True)

    for suite in suites:
        record = play(agent, suite)
        log_record(args.run_dir, {"step": step, "weights": checksum_of(agent), **record})
        if results:  # --force replaces a score, but not with a stand-in's
            add_record(results, record, force=args.force and not record["stand_in"])
        save(f"Step {step}", record)
    for suite in filmed:
        seed = derive_seed(checkpoint["seed"], suite, step)
        frames = video.film(agent, *testers[suite], suite, seed, args.video_size)
        print(f"Wrote {video.write(args.run_dir / 'videos', f'{suite}-{step}-{args.video_size}p', frames)}")
    if not results:
        return
    for suite in floors:
        player = RandomAgent(checkpoint["spaces"][1], discrete, checkpoint["seed"])
        record = results.setdefault("random", {})[suite] = play(player, suite)
        save("Random policy", record)
    for suite in idle:
        record = results.setdefault("idle", {})[suite] = play(IdleAgent(checkpoint["spaces"][1], discrete), suite)
        save("Doing nothing", record)
    if cost:
        play(agent, args.suites[0], 1)  # the first episode pays for loading kernels
        start = time.perf_counter()
        record = play(agent, args.suites[0])
        seconds = time.perf_counter() - start
        times = {"episodes": args.episodes, "seconds_per_test": seconds, "seconds_per_episode": seconds / args.episodes}
        results["cost"] = static_cost(script, checkpoint, args.run_dir) | times
        save(f"In {seconds:.2f} s", record)


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    with exit_on_error():
        if args.episodes < 1 or not args.suites:
            raise RunError("give at least one of --suites, and at least 1 as --episodes.")
        if not 16 <= args.video_size <= 2160:
            raise RunError("--video-size must be from 16 to 2160.")
        if args.data_dir and not args.data_dir.is_dir():
            raise RunError(f"--data-dir {args.data_dir} is not a folder.")
        open_checkpoint(args.run_dir)  # a folder that is no run gets no lock
        with locked(args.run_dir):
            evaluate_run(args, open_checkpoint(args.run_dir))


if __name__ == "__main__":
    main()
