"""Whether a PPO agent's features group by level: t-SNE, and the distances of pairs of frames (Fig. S7 of SAR).

python -m benchmark.tsne --runs runs/ppo runs/sar
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score

from .analysis import Cell, Layer, features, fitted, load_ppo_runs, play, run_tool, show
from .common import GAMES, RunError, derive_seed


@dataclass
class Args:
    """Embed each agent's features of the same frames in the plane, coloured by level."""

    runs: tuple[Path, ...]
    """folders of PPO runs on one Procgen game; the first plays, and each gets a panel"""
    levels: Literal["train", "test"] = "test"
    """where the frames come from"""
    episodes: int = 10
    """episodes, each on a random level"""
    steps: int = 150
    """the most frames of an episode"""
    gaps: tuple[int, ...] = (5, 15)
    """the steps between the two frames of a pair"""
    layer: Layer = "embedding"
    """the features: the map of the second or the last IMPALA block, or the 256 numbers that the heads read"""
    perplexity: int = 30
    """t-SNE's number of neighbours"""
    seed: int = 1
    """chooses the levels and the actions, and seeds t-SNE"""
    out: Path = Path("reports/tsne.png")
    """the picture"""


def pair_starts(episode: np.ndarray, gap: int) -> np.ndarray:
    """The frames that have another of their own episode `gap` steps later."""
    return np.flatnonzero(episode[:-gap] == episode[gap:])


def pair_distance(points: np.ndarray, episode: np.ndarray, gap: int) -> float:
    starts = pair_starts(episode, gap)
    return float(np.linalg.norm(points[starts + gap] - points[starts], axis=1).mean())


def measures(points: np.ndarray, episode: np.ndarray, level: np.ndarray, gaps: Sequence[int]) -> dict[str, float]:
    """The paper's distances, the distance of any two frames as their scale, and how well levels cluster."""
    distances = {f"{gap} frames apart": pair_distance(points, episode, gap) for gap in gaps}
    return distances | {"any two frames": pdist(points).mean(), "silhouette by level": silhouette_score(points, level)}


def scatter(axes: Axes, points: np.ndarray, level: np.ndarray, examples: dict[str, list[int]]) -> None:
    for number, name in enumerate(dict.fromkeys(level)):
        style: dict[str, Any] = {"color": f"C{number}", "marker": "o^sD"[number // 10 % 4], "markersize": 2.5}
        axes.plot(*points[level == name].T, linestyle="", label=str(name), **style)
    for letter, pair in examples.items():
        axes.plot(*points[pair].T, "o-", color="black", markerfacecolor="none", linewidth=1)
        axes.annotate(letter, points[pair[0]], (5, 5), textcoords="offset points", size=12, weight="bold")
    axes.set_aspect("equal", "datalim")


def draw(args: Args) -> Figure:
    runs = load_ppo_runs(args.runs)
    _, player, settings = runs[0]
    if settings.env_id not in GAMES:
        raise RunError(f"this analysis colours frames by Procgen's levels, and {settings.env_id} has none.")
    episodes = play(player, settings, args.levels, args.episodes, args.steps, args.seed)
    frames, lengths = np.concatenate([e.frames for e in episodes]), [len(e.frames) for e in episodes]
    episode, level = np.arange(len(episodes)).repeat(lengths), np.repeat([e.level for e in episodes], lengths)
    if not 0 < min(args.gaps) <= (gap := max(args.gaps)) < max(lengths):
        raise RunError(f"--gaps must be above 0 and below {max(lengths)}, the frames of the longest episode.")
    if len(set(level)) < 2 or len(frames) <= args.perplexity:
        found = f"{len(frames)} frames of {len(set(level))}"
        raise RunError(f"t-SNE needs over {args.perplexity} frames of 2 levels, and has {found}. Raise --episodes.")

    starts = pair_starts(episode, gap)
    by_level = [starts[level[starts] == name] for name in dict.fromkeys(level[starts])]
    middles = [own[len(own) // 2] for own in by_level]
    examples = {letter: [start, start + gap] for letter, start in zip("ABC", middles, strict=False)}
    figure = Figure((max(9, 4.5 * len(runs) + 1.5), 7.5), dpi=120, layout="constrained")
    figure.suptitle(f"{settings.env_id}, {args.levels} levels: t-SNE of the {args.layer}, and mean distances")
    top, bottom = figure.subfigures(2, height_ratios=(3.3, 1), squeeze=False)[:, 0]
    for run, axes in zip(runs, top.subplots(1, len(runs), squeeze=False)[0], strict=True):
        codes = features(run.agent, frames, args.layer).flatten(1).numpy()
        if not np.ptp(codes, axis=0).any():
            raise RunError(f"{run.settings.exp_name} has the same {args.layer} for every frame. Try another --layer.")
        points = TSNE(perplexity=args.perplexity, random_state=derive_seed(args.seed, "tsne", 0)).fit_transform(codes)
        in_plane, in_features = (measures(space, episode, level, args.gaps) for space in (points, codes))
        table = [f"{'':20}{'t-SNE':>8}{'features':>10}"]
        table += [f"{name:20}{in_plane[name]:8.3f}{in_features[name]:10.3f}" for name in in_plane]
        print(run.label.replace("\n", ", "), *table, sep="\n")
        scatter(axes, points, level, examples)
        axes.set_title(fitted(run.label, 45))
        axes.set_xlabel("\n".join(table), family="monospace")
    if len(set(level)) <= 16:  # more do not fit
        top.legend(handles=axes.get_legend_handles_labels()[0], loc="outside right upper", title="level", markerscale=2)
    cells = [Cell(frames[i], f"{key} + {i - pair[0]}") for key, pair in examples.items() for i in pair]
    for axes, cell in zip(bottom.subplots(1, len(cells)), cells, strict=True):
        show(axes, cell)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(Args, draw, argv)


if __name__ == "__main__":
    main()
