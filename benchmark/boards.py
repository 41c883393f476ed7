"""Two tables that set agents beside both floors: a leaderboard of methods, and a list of single runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from . import stats
from .runs import IDLE, RANDOM, Run
from .tables import MISSING, Layout, Table, count, interval, marks, number

HARD = "all hard"


def floors(runs: Sequence[Run]) -> dict[tuple[str, str, str], dict[str, Any]]:
    """The test of each floor, task and suite."""
    found = {(RANDOM, run.task, test["suite"]): test for run in runs for test in run.random_tests}
    return found | {(IDLE, run.task, test["suite"]): test for run in runs for test in run.idle_tests}


def with_hard_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Adds each run's mean over the suites whose names end in `hard`, if it has them all."""
    hard = scores[scores.suite.str.endswith("hard")]
    about = {"short": "any", "stand_in": "any", "other_code": "any", "score": "mean", "row": "nunique"}
    means = hard.groupby(["method", "task", "seed"], as_index=False).agg(about)
    return pd.concat([scores, means[means.row == hard.row.nunique()].assign(row=HARD)])


def with_idle(runs: Sequence[Run], scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Adds the score for doing nothing to each test that has one."""
    idle = {(run.task, test["suite"], test["test"]): test for run in runs for test in run.idle_tests}
    return pd.concat(
        [scores]
        + [
            scores[(scores.task == task) & (scores.suite == suite) & (scores.test == described)]
            .head(1)
            .assign(method=IDLE, seed=0, score=test[metric], short=False, stand_in=False, other_code=False)
            for (task, suite, described), test in idle.items()
        ]
    )


def leaderboard(runs: Sequence[Run], scores: pd.DataFrame, layout: Layout, metric: str) -> Table:
    scores = with_idle(runs, scores, metric)
    tasks, scale, scores = scores.task.nunique(), scores.score.abs().max(), with_hard_means(scores)
    columns = [*dict.fromkeys(label for _, label, _ in layout.rows), *[HARD] * (HARD in scores.row.values)]
    rows, numbers, ranks = [], [], {}
    for method in (method for method in [*layout.methods, IDLE] if method in scores.method.values):
        own, cells = scores[scores.method == method], []
        for column in columns:
            samples = [seeds.to_numpy() for _, seeds in own[own.row == column].groupby("task").score]
            mean = stats.mean_over_tasks(samples) if len(samples) == tasks else None
            cells.append(interval(mean, scale) + marks(own[own.row == column]) if mean else MISSING)
            numbers.append([method, column, *(mean or [np.nan] * 3)])
        ranks[method] = method in (RANDOM, IDLE), -mean.value if mean else np.inf  # by the last column
        flops = [run.cost[key] for run in runs if run.method == method and (key := "flops_per_update") in run.cost]
        cost = f"{np.mean(flops) / 1e9:.2f}" if flops else MISSING
        label = method if mean or ranks[method][0] else f"{method} (not ranked)"
        ranks[label] = ranks[method]
        rows.append([label, "" if ranks[method][0] else str(own.seed.nunique()), *cells, cost])
    notes = [
        f"Mean {metric} over the tasks and seeds, ranked by the last score. Brackets: 95% intervals from a bootstrap of"
        " the seeds within each task. They need two seeds, and are too narrow with few.",
        "GFLOP: billions of operations in the convolutions and matrix products of one update.",
    ]
    frame = pd.DataFrame(numbers, columns=["method", "suite", "mean", "low", "high"])
    rows.sort(key=lambda row: ranks[row[0]])
    return Table("leaderboard", "Leaderboard", ["Method", "Seeds", *columns, "GFLOP"], rows, frame, notes)


def run_list(runs: Sequence[Run], layout: Layout) -> Table:
    """A run has learned if it beats each floor by three standard errors of their difference."""
    rows, numbers = [], []
    alike = {run.conditions: floors([each for each in runs if each.conditions == run.conditions]) for run in runs}
    shown = {(task, suite) for task, _, suite in layout.rows}
    several_seeds = len({run.seed for run in runs}) > 1
    for run in sorted(runs, key=lambda run: (list(layout.methods).index(run.method), run.task, run.seed)):
        name = f"{run.method}, seed {run.seed}" if several_seeds else run.method
        for test in (test for test in run.tests if (run.task, test["suite"]) in shown):
            known, absent = alike[run.conditions], {"return": np.nan, "error": np.nan}
            tests = [test, *(known.get((floor, run.task, test["suite"]), absent) for floor in (RANDOM, IDLE))]
            means, errors = (np.array([each[key] for each in tests]) for key in ("return", "error"))
            margins = means[0] - means[1:] - 3 * np.hypot(errors[0], errors[1:])
            verdict = MISSING if np.isnan(margins).any() else "yes" if margins.min() > 0 else "no"
            scale = np.nanmax(np.abs(means))
            cells = [
                MISSING if np.isnan(mean) else number(mean, scale) + f" ± {number(error, scale)}" * bool(error >= 0)
                for mean, error in zip(means, errors, strict=True)
            ]
            cells[0] += "‡" * (test["stand_in"] or run.trained_on_stand_in) + "§" * test["other_code"]
            rows.append([name, run.task, test["suite"], count(pd.Series([run.steps])), *cells, verdict])
            numbers.append([run.method, run.task, test["suite"], run.seed, run.steps, *means, *errors, verdict])
    header = ["Run", "Task", "Suite", "Steps", "Return", "Random policy", "Doing nothing", "Above both"]
    columns = ["method", "task", "suite", "seed", "steps", "return", "random", "idle"]
    columns += ["return_error", "random_error", "idle_error", "above_both"]
    notes = ["Mean ± standard error over test episodes. Above both: by three standard errors of each difference."]
    return Table("runs", "Each run", header, rows, pd.DataFrame(numbers, columns=columns), notes)
