"""Draws our learning curves over other people's published ones.

    python -m benchmark.curves runs/starpilot --out docs/curves.png  # also writes the points, as docs/curves.csv
    python -m benchmark.curves docs/curves.csv                       # from those points alone
    python -m benchmark.curves docs/curves.csv runs/more             # with those of a run that goes on from them

published.csv has the least, the mean and the most over the authors' runs, for the steps up to `step`:

- `ppo`: training returns in windows of 100,000 steps, in the three easy-200 logs of openai/train-procgen.
- `sar` and `sar unseen`: training and test returns in windows of 500,000 steps, in the one log of
  POSTECH-CVLab/style-agnostic-RL. `sar's ppo` and `sar unseen's ppo` are the same from OpenAI's logs.
- `drq`: the tests of ten seeds in data/dmc_planet_bench.csv of denisyarats/drq.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from . import evaluate, scripts
from .analysis import run_tool
from .common import RunError

PUBLISHED = pd.read_csv(Path(__file__).with_name("published.csv"))
# For each kind of curve: its title, whose the published one is, and our own tag in TensorBoard.
SOURCES = {
    "ppo": ("PPO", "OpenAI's 3 runs", "charts/episodic_return"),
    "drq": ("DrQ", "its authors' 10", "eval/clean"),
    "sar": ("SAR, training levels,", "SAR's authors", "charts/episodic_return"),
    "sar unseen": ("SAR, unseen levels,", "SAR's authors", "eval/test"),
}
COLUMNS = ["task", "algo", "seed", "step", "score"]
WINDOW = 100_000
WINDOWS = {"ppo": WINDOW, "sar": 5 * WINDOW}


@dataclass
class Args:
    """Draw runs of PPO, SAR or DrQ over the published curves of the same task."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """run folders, finished or not, or CSV files that this tool wrote"""
    out: Path = Path("reports/curves.png")
    """the picture; its points go beside it, as CSV"""


def longer_tests(run_dir: Path) -> dict[int, float]:
    """For each step, the test on unseen levels with the most episodes, counting those of the agents under weights/."""
    logs = [run_dir / "evaluations.jsonl", *run_dir.glob("weights/*/evaluations.jsonl")]
    records = [record for log in logs for record in evaluate.read_records(log) if record["suite"] == "test"]
    records.sort(key=lambda record: len(record["returns"]))
    return {record["step"]: float(np.mean(record["returns"])) for record in records}


def points_of(path: Path) -> pd.DataFrame:
    """A run's scores, measured as the published ones were. An unfinished window is left out."""
    if path.suffix == ".csv":
        return pd.read_csv(path).reindex(columns=COLUMNS).dropna()
    run = scripts.open_checkpoint(path := scripts.run_folder(path))
    known = {pair for pair in zip(PUBLISHED.task, PUBLISHED.algo, strict=True) if " " not in pair[1]}
    if (run["env_id"], run["algo"]) not in known:
        offered = ", ".join(f"{algo} on {task}" for task, algo in sorted(known))
        raise RunError(f"{path} is {run['algo']} on {run['env_id']}. There are published curves for {offered}.")
    log, tag = EventAccumulator(str(path), {"scalars": 0}).Reload(), SOURCES[run["algo"]][2]
    events = log.Scalars(tag) if tag in log.Tags()["scalars"] else []
    points = pd.DataFrame(
        [(run["algo"], event.step, event.value) for event in events], columns=["algo", "step", "score"]
    )
    if window := WINDOWS.get(run["algo"]):
        points["step"] = window * np.ceil(points.step / window).astype(int)
    if run["algo"] == "sar" and (tests := longer_tests(path)):
        unseen = pd.DataFrame({"algo": "sar unseen", "step": tests.keys(), "score": tests.values()})
        points = pd.concat([points, unseen])
    points = points[points.step <= run["global_step"]].groupby(["algo", "step"], as_index=False).mean().round(2)
    return points.assign(task=run["env_id"], seed=run["seed"])[COLUMNS]


def draw_published(axes: Axes, task: str, algo: str) -> None:
    def curve(name: str) -> pd.DataFrame:
        return PUBLISHED[(PUBLISHED.task == task) & (PUBLISHED.algo == name)]

    theirs, whose = curve(algo), SOURCES[algo][1]
    if algo.startswith("sar"):
        axes.plot(theirs.step, theirs["mean"], color="black", linewidth=1, label=whose)
        theirs, whose = curve(f"{algo}'s ppo"), "PPO, OpenAI's 3 runs"
    axes.fill_between(theirs.step, theirs.low, theirs.high, color="0.85", label=f"{whose}: least to most")


def draw(args: Args) -> Figure:
    if (points := pd.concat(map(points_of, args.runs)).drop_duplicates()).empty:
        cure = f"PPO has one every {WINDOW} steps, SAR every {WINDOWS['sar']}, and DrQ for each test on clean."
        raise RunError(f"there is no point to draw. {cure}")
    points.to_csv(args.out.with_suffix(".csv"), index=False)
    panels = points.groupby(["task", "algo"])
    figure = Figure((4.6 * len(panels), 3), dpi=130, layout="constrained")
    for index, ((task, algo), ours) in enumerate(panels, 1):
        title = f"{SOURCES[algo][0]} on {task}"
        axes = figure.add_subplot(1, len(panels), index, title=title, xlabel="steps", ylabel="return")
        draw_published(axes, task, algo)
        for seed, run in ours.groupby("seed"):
            axes.plot(run.step, run.score, ".-", label=f"ours, seed {seed}")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(frameon=False, loc="upper left")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(Args, draw, argv)


if __name__ == "__main__":
    main()
