"""Reads run folders into data frames of scores, keeping apart whatever was run with different settings."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
import pandas as pd

RANDOM = "random policy"
IDLE = "doing nothing"
WARM_UP = "@warm-up"
# Flags that change neither what a run learns nor how its agent is tested.
INCIDENTAL = {
    *("exp_name", "run_dir", "resume", "checkpoint_seconds", "cuda", "compile", "torch_deterministic", "data_dir"),
    *("eval_suites", "eval_every", "eval_episodes", "capture_video", "track", "wandb_project_name", "wandb_entity"),
    *("eval_envs", "eval_max_steps"),
}
# Flags that the papers tune for each task: a method stays one method when they differ between tasks.
PER_TASK = {"env_id", "adv_coef", "gen_coef", "value_sim_coef", "action_repeat"}
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError)


@dataclass
class Run:
    """A finished run. `method` is its --exp-name, with the settings that tell it from others of that name."""

    dir: Path
    name: str
    method: str
    task: str
    seed: int
    steps: int
    settings: dict[str, str]
    trained_on_stand_in: bool
    tests: list[dict[str, Any]]
    random_tests: list[dict[str, Any]]
    cost: dict[str, float]
    spoiled: tuple[str, ...] = ()  # the suites whose returns are not all finite
    idle_tests: Sequence[dict[str, Any]] = ()

    @property
    def procgen(self) -> bool:
        return self.settings["script"].startswith("ppo_")


def short_names(env_id: str, suite: str) -> tuple[str, str]:
    """A task and a suite as tables show them. DrawerWorld's ids hold both."""
    drawer = r"benchmark\.drawerworld:(\w+)-(\w+)-v0"
    task = re.sub(drawer, r"\1", env_id).removesuffix("-Grid")
    same_task = (match := re.fullmatch(drawer, suite)) and match[1] == task
    return task, match[2] if match and same_task else suite


def spelling(task: str) -> str:
    """What the usual spellings of a task have in common."""
    return re.sub(r"^(dm_control|dmc)[-_/:]|procgen|v0$|[\W_]", "", task.lower())


def summarize(record: dict[str, Any], env_id: str) -> dict[str, Any]:
    """One evaluation as means over its episodes. A return that is not finite makes theirs NaN."""
    returns, successes = record["returns"], record.get("successes")
    mean = fmean(returns) if np.isfinite(np.array(returns, float)).all() else np.nan
    test = f"{record['definition']}; data: {record['data']}" if record["data"] else str(record["definition"])
    return {
        "suite": short_names(env_id, record["suite"])[1],
        "test": test + f"; episodes cut at {record.get('cut_at')} steps" * ("cut_at" in record),
        "stand_in": bool(record["stand_in"]),
        "episodes": len(record["returns"]),
        "return": mean,
        "error": stdev(returns) / len(returns) ** 0.5 if len(returns) > 1 and np.isfinite(mean) else np.nan,
        "success": 100 * fmean(successes) if successes else np.nan,
    }


def final_records(results: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The tests in a results.json, in the form that they have in evaluations.jsonl."""
    for suite, returns in results["eval"].items():
        successes = results["successes"].get(suite)
        yield {"suite": suite, **results["data"]["eval"][suite], "returns": returns, "successes": successes}


def format_1_defaults(script: str, args: dict[str, Any]) -> dict[str, Any]:
    """The settings that came after format 1, as a run that does not store them had them."""
    added: dict[str, Any] = {"from_pixels": False, "obs_key": "", "env_kwargs": "{}"}
    if script.endswith("_baselines"):
        added |= {"revision": 1 if args.get("algo") in ("darl", "soda", "vai") else 2}
    if script.startswith("ppo_"):
        added |= {"encoder": "impala", "encoder_width": 1}
        return added | {"reward_gamma": args.get("gamma"), "image_size": 0, "frame_stack": 1}
    if script == "sac_dmc_baselines":
        added |= {"mask_filters": 32}
        added |= {"strong_augs": ["conv", "overlay", "conv_overlay", "rotate", "shift", "rotate_shift"]}
    if script == "sac_dmc_ear":
        added |= {"residual_block": False, "consistency_coef": 0.0}
        added |= {"recipe": False, "strong_augs": [], "student_learning_rate": 5e-4}
    return added | {"overlap": False, "min_reward": 0.0}


def read_run(folder: Path) -> Run:
    results = json.loads((folder / "results.json").read_bytes())
    if results["format"] not in (1, 2):
        raise ValueError(f"it has format {results['format']}, and this release reads formats 1 and 2")
    args, env_id, training_data = results["args"], results["env_id"], results["data"]["training"] or {}
    args = format_1_defaults(results["script"], args) | args
    if not 0 <= results["global_step"] < 2**63:
        raise ValueError(f"its global_step is {results['global_step']}")
    tests = [summarize(record, env_id) for record in final_records(results)]
    stand_in = bool(training_data.get("stand_in"))
    settings = args | {"script": results["script"], "algo": results["algo"], "training_data": training_data.get("data")}
    return Run(
        dir=folder,
        name=str(args["exp_name"]),
        method=str(args["exp_name"]),
        task=short_names(env_id, "")[0],
        seed=int(results["seed"]),
        steps=int(results["global_step"]),
        settings={key: str(settings[key]) for key in settings.keys() - INCIDENTAL - {"seed"}},
        trained_on_stand_in=stand_in,
        tests=[test for test in tests if not np.isnan(test["return"])],
        spoiled=tuple(test["suite"] for test in tests if np.isnan(test["return"])),
        random_tests=[summarize(record, env_id) for record in results.get("random", {}).values()],
        idle_tests=[summarize(record, env_id) for record in results.get("idle", {}).values()],
        cost={key: float(value) for key, value in results.get("cost", {}).items()},
    )


def read_runs(paths: Iterable[Path]) -> tuple[list[Run], list[str]]:
    """Every finished run under `paths`, and a line for each run that had to be skipped."""
    runs, skipped, seen = [], [], set()
    for path in paths:
        for folder, subfolders, files in os.walk(path, followlinks=True):
            subfolders.sort()
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
            elif "results.json" in files:
                subfolders.clear()
                try:
                    runs.append(read_run(Path(folder)))
                except DAMAGE as error:
                    skipped.append(f"{folder}: its results.json is damaged ({type(error).__name__}: {error})")
            elif "checkpoint.pt" in files:
                skipped.append(f"{folder}: it has not finished")
            seen.add(real)
    return runs, skipped


def differing(runs: Sequence[Run]) -> set[str]:
    keys = {key for run in runs for key in run.settings}
    return {key for key in keys if len({run.settings.get(key) for run in runs}) > 1}


def separate(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Gives runs of one name but different settings different `method`s, and skips repeats of a seed."""
    by_name: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        by_name[run.name][run.task].append(run)
    for name, by_task in by_name.items():
        named = [run for group in by_task.values() for run in group]
        per_task = PER_TASK | ({"num_convs"} if named[0].settings["algo"] == "vai" else set())
        keys = (differing(named) - per_task).union(*map(differing, by_task.values()))
        if "script" in keys:  # two scripts have different flags, and naming them all would bury the difference
            scripts = {run.settings["script"] for run in named}
            within = set[str]().union(*(differing([r for r in named if r.settings["script"] == s]) for s in scripts))
            keys &= within | {"script"}
        for run in named if keys else ():
            run.method = f"{name} [{', '.join(f'{k}={run.settings[k]}' for k in sorted(keys & run.settings.keys()))}]"
    kept: dict[tuple[str, str, int], Run] = {}
    firsts = [(run, kept.setdefault((run.method, run.task, run.seed), run)) for run in runs]
    return list(kept.values()), [f"{run.dir}: it repeats {first.dir}" for run, first in firsts if run is not first]


def read_history(run: Run, skipped: list[str]) -> list[dict[str, Any]]:
    """The tests in evaluations.jsonl. Where a resumed run repeated one, the last counts."""
    path, history = run.dir / "evaluations.jsonl", {}
    try:
        for line in path.read_bytes().splitlines() if path.exists() else ():
            record = json.loads(line)
            step = int(record["step"])
            history[record["suite"], step] = summarize(record, run.settings["env_id"]) | {"step": step}
    except DAMAGE as error:
        skipped.append(f"{path}: it is damaged ({type(error).__name__}: {error})")
        return []
    return sorted(history.values(), key=lambda test: test["step"])


def end_of_warm_up(run: Run, history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first test of each suite at or after the step where the adversarial branch starts."""
    start = int(run.settings.get("adv_start_step", 0))
    later = [test for test in history if start and start <= test["step"] < run.steps]
    return [test | {"warm_up": True} for test in later if test["step"] == later[0]["step"]]


def as_frame(tests: Iterable[tuple[Run, dict[str, Any]]], metric: str, full_steps: int | None) -> pd.DataFrame:
    """A row for each test. A run is short below `full_steps`, by default its paper's length."""
    rows = []
    for run, test in tests:
        suffix, random = WARM_UP * test.get("warm_up", False), test.get("random", False)
        identity = (RANDOM, RANDOM, 0) if random else (run.name + suffix, run.method + suffix, run.steps)
        short = not random and run.steps < (full_steps or (100_000_000 if run.procgen else 500_000))
        stand_in = not random and (test["stand_in"] or run.trained_on_stand_in)
        easy = run.settings.get("distribution_mode") == "easy"
        about = test["suite"], test["test"], test["episodes"], short, stand_in, easy
        rows.append((*identity[:2], run.task, run.seed, test.get("step", identity[2]), test[metric], *about))
    columns = (
        "name",
        "method",
        "task",
        "seed",
        "steps",
        "score",
        "suite",
        "test",
        "episodes",
        "short",
        "stand_in",
        "easy",
    )
    return pd.DataFrame(rows, columns=columns).dropna(subset="score")


def separate_tests(scores: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Adds `row`: the suite's name, numbered where the name stands for several tests of one task."""
    scores, notes = scores.assign(row=scores.suite), []
    for (task, suite), group in scores.groupby(["task", "suite"]):
        tests = sorted(group.test.unique())
        for number, test in enumerate(tests if len(tests) > 1 else (), 1):
            scores.loc[group.index[group.test == test], "row"] = f"{suite} #{number}"
            notes.append(f"On {task}, {suite} #{number} is: {test}.")
    return scores, notes
