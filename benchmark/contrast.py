"""Two tables for a controlled experiment: what each method keeps under a shift, and what it adds to the control."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from . import stats
from .runs import IDLE, RANDOM
from .tables import MISSING, TRAINING_SUITES, Layout, Table, count, interval, marks, number


def trained(layout: Layout, scores: pd.DataFrame) -> list[str]:
    return [method for method in layout.methods if method != RANDOM and method in scores.method.values]


def tests(scores: pd.DataFrame, layout: Layout) -> Iterator[tuple[str, str, dict[str, pd.DataFrame]]]:
    """Each row's task and label, and the scores of the methods that have it."""
    for task, label, _ in layout.rows:
        yield task, label, dict(iter(scores[(scores.task == task) & (scores.row == label)].groupby("method")))


def share_kept(cell: pd.DataFrame, scores: pd.DataFrame) -> float:
    """The runs' mean score over the same runs' on the suite that they trained on, if that is above 0."""
    keys = ["method", "task", "seed"]
    both = cell.merge(scores[scores.suite.isin(TRAINING_SUITES)], on=keys, suffixes=("", "_at_home"))
    return both.score.mean() / both.score_at_home.mean() if both.score_at_home.mean() > 0 else np.nan


def share_table(scores: pd.DataFrame, layout: Layout) -> Table:
    methods = trained(layout, scores)
    floors = [floor for floor in (RANDOM, IDLE) if floor in scores.method.values]
    rows, numbers = [], []
    for task, label, cells in tests(scores, layout):
        rows.append([task, label])
        for method in methods + floors:
            if (cell := cells.get(method)) is None:
                rows[-1].append(MISSING)
                continue
            mean = cell.score.mean()
            shifted = method in methods and not cell.suite.isin(TRAINING_SUITES).any()
            share = share_kept(cell, scores) if shifted else np.nan
            text = number(mean, scores[scores.task == task].score.abs().max())
            rows[-1].append(text + ("" if np.isnan(share) else f" ({share:.0%})") + marks(cell))
            numbers.append([task, label, method, len(cell), mean, share])
    runs = [scores[scores.method == method] for method in methods]
    sizes = [f"{own.seed.nunique()} × {count(own.steps)}" for own in runs]
    rows.append(["Seeds × steps", "", *sizes, *[""] * len(floors)])
    frame = pd.DataFrame(numbers, columns=["task", "suite", "method", "seeds", "mean", "share"])
    notes = ["The mean over the seeds, and its share of the same runs' score on the suite that they trained on."]
    return Table("shares", "What each method keeps", ["Task", "Suite", *methods, *floors], rows, frame, notes)


def gain_table(scores: pd.DataFrame, layout: Layout, control: str) -> Table:
    methods = [method for method in trained(layout, scores) if method != control]
    rows, numbers = [], []
    for task, label, cells in tests(scores, layout):
        rows.append([task, label])
        for method in methods:
            if method not in cells or control not in cells:
                rows[-1].append(MISSING)
                continue
            gain = stats.difference(cells[method].score.to_numpy(), cells[control].score.to_numpy())
            text = interval(gain, scores[scores.task == task].score.abs().max())
            rows[-1].append(text + marks(pd.concat([cells[method], cells[control]])))
            numbers.append([task, label, method, control, *gain])
    frame = pd.DataFrame(numbers, columns=["task", "suite", "method", "control", "gain", "low", "high"])
    notes = [f"Each mean less that of {control}. Brackets: Welch's 95% intervals, which need two seeds on each side."]
    return Table("gains", f"What each method adds to {control}", ["Task", "Suite", *methods], rows, frame, notes)
