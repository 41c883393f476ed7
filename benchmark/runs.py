"""Reads run folders into data frames of scores, keeping apart whatever was run with different settings."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
import pandas as pd

from .common import SCRIPTS
from .formats import FORMATS
from .formats import format_1_defaults as format_1_defaults
from .names import spelling as spelling

RANDOM = "random policy"
IDLE = "doing nothing"
WARM_UP = "@warm-up"
# Flags that change neither what a run learns nor how its agent is tested.
INCIDENTAL = {
    *("exp_name", "run_dir", "resume", "checkpoint_seconds", "cuda", "compile", "torch_deterministic", "data_dir"),
    *("eval_suites", "eval_every", "eval_episodes", "capture_video", "track", "wandb_project_name", "wandb_entity"),
    *("eval_envs", "eval_max_steps", "keep_weights"),
}
# Flags that change the task, or the scale of its returns. Runs that differ in one of them never share a row.
OF_THE_TASK = {"episode_length", "action_repeat", "min_reward", "fast_render", "distribution_mode", "num_levels"}
OF_THE_TASK |= {"env_kwargs", "from_pixels", "obs_key"}
# Flags that the papers tune for each task: a method stays one method when they differ between tasks.
PER_TASK = {"env_id", "adv_coef", "gen_coef", "value_sim_coef", "action_repeat", "noise_steps"}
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
    training_checksum: int | None = None  # of the images that it trained with
    conditions: str = ""  # the settings that tell its task from others of that name
    data_names: dict[tuple[str, int | None], str] = field(default_factory=dict)  # see `name_data`

    @property
    def procgen(self) -> bool:
        return self.settings["script"].startswith("ppo_")


def short_names(env_id: str, suite: str) -> tuple[str, str]:
    """A task and a suite as tables show them. DrawerWorld's ids hold both."""
    drawer = r"(?:benchmark|sar_ear)\.drawerworld:(\w+)-(\w+)-v0"
    task = re.sub(drawer, r"\1", env_id).removesuffix("-Grid")
    same_task = (match := re.fullmatch(drawer, suite)) and match[1] == task
    return task, match[2] if match and same_task else suite


def summarize(record: dict[str, Any], env_id: str) -> dict[str, Any]:
    """One evaluation as means over its episodes. A return that is not finite makes theirs NaN."""
    returns, successes = record["returns"], record.get("successes")
    mean = fmean(returns) if np.isfinite(np.array(returns, float)).all() else np.nan
    about = {key: record.get(key) for key in ("data", "checksum", "cut_at")} | {"definition": str(record["definition"])}
    return {
        **about,
        "suite": short_names(env_id, record["suite"])[1],
        "test": describe(about, about["data"]),
        "stand_in": bool(record["stand_in"]),
        "other_code": "other_code" in record,
        "episodes": len(record["returns"]),
        "return": mean,
        "error": stdev(returns) / len(returns) ** 0.5 if len(returns) > 1 and np.isfinite(mean) else np.nan,
        "success": 100 * fmean(successes) if successes else np.nan,
    }


def describe(test: dict[str, Any], data: Any, conditions: str = "") -> str:
    """Scores share a row if they share this."""
    parts = test["definition"], data and f"data: {data}", test["cut_at"] and f"episodes cut at {test['cut_at']} steps"
    return "; ".join(filter(None, [*parts, conditions]))


def describe_in_run(test: dict[str, Any], run: Run) -> str:
    return describe(test, run.data_names.get((str(test["data"]), test["checksum"]), test["data"]), run.conditions)


def final_records(results: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The tests in a results.json, in the form that they have in evaluations.jsonl."""
    for suite, returns in results["eval"].items():
        successes = results["successes"].get(suite)
        yield {"suite": suite, **results["data"]["eval"][suite], "returns": returns, "successes": successes}


def settings_of(results: dict[str, Any]) -> dict[str, Any]:
    """All that may tell one method from another, in the same terms whichever release stored it."""
    script, args = results["script"], results["args"]
    defaults = format_1_defaults(script, args)
    settings = {key: defaults[key] for key in defaults if script in SCRIPTS or key in OF_THE_TASK} | args
    settings |= {"script": script, "algo": results["algo"], "code": " + ".join(results.get("code", ["stock"]))}
    settings["training_data"] = (results["data"]["training"] or {}).get("data")
    settings["env_kwargs"] = json.dumps(json.loads(settings["env_kwargs"]), sort_keys=True)
    if script == "sac_dmc_ear":
        if not settings["recon_coef"]:  # the variant then only sets inverse_coef
            settings["variant"] = "paper"
        settings["algo"] = "recipe" if settings["strong_augs"] else "ear"
    if not re.search(r"-v\d|:", results["env_id"]) or "drawerworld" in results["env_id"]:
        settings.pop("image_layout", None)  # our own frames are read in one way only
    return settings


def read_run(folder: Path) -> Run:
    results = json.loads((folder / "results.json").read_bytes())
    if results["format"] not in FORMATS:
        raise ValueError(f"it has format {results['format']}, and this release reads formats 1 and 2")
    args, env_id, training_data = results["args"], results["env_id"], results["data"]["training"] or {}
    if not 0 <= results["global_step"] < 2**63:
        raise ValueError(f"its global_step is {results['global_step']}")
    tests = [summarize(record, env_id) for record in final_records(results)]
    stand_in = bool(training_data.get("stand_in"))
    settings = settings_of(results)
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
        training_checksum=training_data.get("checksum"),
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


def name_data(found: Iterable[tuple[str, int | None]]) -> dict[tuple[str, int | None], str]:
    """One name for each content, from data as (description, checksum). Data without a checksum goes by its path."""
    pairs = list(dict.fromkeys(found))
    contents: dict[str, list[int]] = defaultdict(list)
    for text, checksum in pairs:
        if checksum is not None:
            contents[text].append(checksum)
    names: dict[int, str] = {}
    for text, checksums in contents.items():
        for checksum in checksums:
            names.setdefault(checksum, f"{text} (checksum {checksum:08x})" if len(checksums) > 1 else text)
    known = {(text, checksum): names[checksum] for text, checksum in pairs if checksum is not None}
    return known | {(text, None): names[only[0]] for text, only in contents.items() if len(only) == 1}


def reconcile(runs: Sequence[Run]) -> None:
    """Describes the runs' tests and training data so that like is alike, and unlike is not."""
    tests = [(run, test) for run in runs for test in (*run.tests, *run.random_tests, *run.idle_tests)]
    trained_on = [(run.settings["training_data"], run.training_checksum) for run in runs]
    names = name_data([*trained_on, *((str(test["data"]), test["checksum"]) for _, test in tests if test["data"])])
    tasks = {run.task for run in runs}
    keys = {task: differing([run for run in runs if run.task == task]) & OF_THE_TASK for task in tasks}
    for run, data in zip(runs, trained_on, strict=True):
        run.settings["training_data"], run.data_names = names.get(data, data[0]), names
        run.conditions = ", ".join(f"{key}={run.settings.get(key)}" for key in sorted(keys[run.task]))
    for run, test in tests:
        test["test"] = describe_in_run(test, run)


def separate(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Gives runs of one name but different settings different `method`s, and skips repeats of a seed."""
    reconcile(runs)
    by_name: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        by_name[run.name][run.task].append(run)
    for name, by_task in by_name.items():
        named = [run for group in by_task.values() for run in group]
        per_task = PER_TASK | {"vai": {"num_convs"}, "drqv2": {"n_step", "batch_size"}}.get(
            named[0].settings["algo"], set()
        )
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
            test = summarize(record, run.settings["env_id"])
            history[record["suite"], step] = test | {"step": step, "test": describe_in_run(test, run)}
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
        about = test["suite"], test["test"], test["episodes"], short, stand_in, easy, test["other_code"]
        rows.append((*identity[:2], run.task, run.seed, test.get("step", identity[2]), test[metric], *about))
    columns = ["name", "method", "task", "seed", "steps", "score"]
    columns += ["suite", "test", "episodes", "short", "stand_in", "easy", "other_code"]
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
