"""Draws our learning curves over other people's published ones.

    python -m benchmark.curves runs/starpilot --out docs/curves.png  # also writes the points, as docs/curves.csv
    python -m benchmark.curves docs/curves.csv                       # from those points alone

published.csv has the least, the mean and the most over the authors' runs. For PPO these are training returns in the
100,000 steps up to `step`, in the three easy-200 logs of openai/train-procgen. For DrQ they are the tests of ten
seeds in data/dmc_planet_bench.csv of denisyarats/drq.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark import scripts
from benchmark.analysis import run_tool
from ppo_procgen_sar import RunError

PUBLISHED = pd.read_csv(Path(__file__).with_name("published.csv"))
SOURCES = {"ppo": ("PPO", "OpenAI's 3 runs", "charts/episodic_return"), "drq": ("DrQ", "its authors' 10", "eval/clean")}
COLUMNS = ["task", "algo", "seed", "step", "score"]
WINDOW = 100_000


@dataclass
class Args:
    """Draw runs of PPO or DrQ over the published curves of the same task."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """run folders, finished or not, or CSV files that this tool wrote"""
    out: Path = Path("reports/curves.png")
    """the picture; its points go beside it, as CSV"""


def points_of(path: Path) -> pd.DataFrame:
    """A run's scores, measured as the published ones were. An unfinished window is left out."""
    if path.suffix == ".csv":
        return pd.read_csv(path).reindex(columns=COLUMNS).dropna()
    run = scripts.open_checkpoint(path := scripts.run_folder(path))
    if (run["env_id"], run["algo"]) not in (known := set(zip(PUBLISHED.task, PUBLISHED.algo, strict=True))):
        offered = ", ".join(f"{algo} on {task}" for task, algo in sorted(known))
        raise RunError(f"{path} is {run['algo']} on {run['env_id']}. There are published curves for {offered}.")
    log, tag = EventAccumulator(str(path), {"scalars": 0}).Reload(), SOURCES[run["algo"]][2]
    events = log.Scalars(tag) if tag in log.Tags()["scalars"] else []
    points = pd.DataFrame([(event.step, event.value) for event in events], columns=["step", "score"])
    if run["algo"] == "ppo":
        points["step"] = WINDOW * np.ceil(points.step / WINDOW).astype(int)
    points = points[points.step <= run["global_step"]].groupby("step", as_index=False).mean().round(2)
    return points.assign(task=run["env_id"], algo=run["algo"], seed=run["seed"])[COLUMNS]


def draw(args: Args) -> Figure:
    if (points := pd.concat(map(points_of, args.runs))).empty:
        raise RunError(f"there is no point to draw. PPO has one every {WINDOW} steps, and DrQ for each test on clean.")
    points.to_csv(args.out.with_suffix(".csv"), index=False)
    panels = points.groupby(["task", "algo"])
    figure = Figure((4.6 * len(panels), 3), dpi=130, layout="constrained")
    for index, ((task, algo), ours) in enumerate(panels, 1):
        theirs, (name, whose, _) = PUBLISHED[(PUBLISHED.task == task) & (PUBLISHED.algo == algo)], SOURCES[algo]
        axes = figure.add_subplot(1, len(panels), index, title=f"{name} on {task}", xlabel="steps", ylabel="return")
        axes.fill_between(theirs.step, theirs.low, theirs.high, color="0.85", label=f"{whose}: least to most")
        for seed, run in ours.groupby("seed"):
            axes.plot(run.step, run.score, ".-", label=f"ours, seed {seed}")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(frameon=False, loc="upper left")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(Args, draw, argv)


if __name__ == "__main__":
    main()
