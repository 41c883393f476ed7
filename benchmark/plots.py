"""Learning curves and intensity sweeps: the mean over seeds, in a band of one standard deviation."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .runs import RANDOM
from .tables import MARKS, marks

SWEEP = re.compile(r"(.+):(\d*\.?\d+)")  # a suite with an intensity: ours, or a Gymnasium id
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


@matplotlib.rc_context(STYLE)
def draw(points: pd.DataFrame, methods: Sequence[str], x_label: str, y_label: str, path: Path) -> None:
    """One axes for each `panel` of `points`, and one line of `score` over `x` for each method."""
    panels = points.groupby("panel", sort=False)
    columns = min(4, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure((3.2 * columns + 2, 2.6 * rows + 0.6), layout="constrained")
    lines = {}
    for index, (title, panel) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, title=title, xlabel=x_label, ylabel=y_label)
        for method, runs in panel.groupby("method"):
            curve = runs.groupby("x").score.agg(["mean", "std"])
            if method == RANDOM:
                lines[method] = axes.axhline(runs.score.mean(), color="black", linestyle=":", linewidth=1)
                continue
            number = methods.index(method)
            style = "." * (len(curve) < 15) + ("-" if number < 10 else "--")
            (lines[method],) = axes.plot(curve.index, curve["mean"], style, color=f"C{number}")
            band = curve["mean"] - curve["std"], curve["mean"] + curve["std"]
            axes.fill_between(curve.index, *band, color=f"C{number}", alpha=0.15, linewidth=0)
        if panel.x.max() >= 1000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    shown = [method for method in methods if method in lines]
    labels = [method + marks(points[points.method == method]) for method in shown]
    figure.legend([lines[method] for method in shown], labels, loc="outside right upper", frameon=False)
    notes = ["Mean ± standard deviation over seeds.", *(MARKS[mark] for mark in marks(points))]
    figure.supxlabel("\n".join(notes), fontsize=8, x=0.01, ha="left")
    figure.savefig(path, dpi=130)


def curve_points(history: pd.DataFrame, floors: pd.DataFrame, smoothing: float) -> pd.DataFrame:
    """Each run's tests over its steps, under an exponential moving average. One test alone is no curve."""
    history = history[history.groupby(["task", "row"]).steps.transform("nunique") > 1]
    runs = history.groupby(["method", "task", "row", "seed"]).score
    history = history.assign(score=runs.ewm(alpha=1 - smoothing).mean().droplevel([0, 1, 2, 3]))
    floors = floors.merge(history[["task", "row", "test"]].drop_duplicates(), on=["task", "test"], suffixes=("_", ""))
    points = pd.concat([history, floors])
    return points.assign(panel=points.task + ", " + points.row, x=points.steps)


def sweep_points(scores: pd.DataFrame) -> pd.DataFrame:
    """The scores of suites like distracting:0.2 over their intensity, with `clean` as 0."""
    parts = scores.suite.str.extract(f"^{SWEEP.pattern}$")
    kind = parts[0] + scores.row.str.extract(r"( #\d+)$")[0].fillna("")
    swept = scores.assign(kind=kind, x=parts[1].astype(float)).dropna(subset="x")
    origins = scores[scores.row == "clean"].merge(swept[["task", "kind"]].drop_duplicates()).assign(x=0.0)
    points = pd.concat([swept, origins])
    return points.assign(panel=points.task + ", " + points.kind)
