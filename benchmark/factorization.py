"""EAR's environment-agnostic and environment-specific features (Eq. 1), for the same states in several suites.

python -m benchmark.factorization --run-dir runs/ear
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from torch import Tensor

from sac_dmc_baselines import RunError, derive_seed, describe, is_gym_id, make_env

from .analysis import Cell, Trained, load_run, run_tool, sheet
from .runs import short_names

PARTS = {"base": "whole feature", "eaf": "agnostic (EAF)", "esf": "specific (ESF)"}


@dataclass
class Args:
    """Show both parts of EAR's features, and measure how much each changes with the environment."""

    run_dir: Path
    """the folder of a run of sac_dmc_ear.py"""
    suites: tuple[str, ...] | None = None
    """by default color_hard, video_easy and video_hard or, on a Gymnasium id, the run's --eval-suites"""
    steps: int = 50
    """steps of the episode to measure on"""
    shown_step: int = 3
    """the step to show, or the last if the episode is shorter"""
    data_dir: Path | None = None
    """the suites' data; by default the run's own --data-dir"""
    seed: int = 1
    """chooses the episode and the distractions"""
    out: Path = Path("reports/factorization.png")
    """the picture"""
    episodes: int = 1
    """episodes to measure on, each with distractions of its own; the first is shown"""


def same_states(run: Trained, suites: Sequence[str], steps: int, seed: int) -> tuple[np.ndarray, list[bool]]:
    """An episode played in the first suite and replayed in the others, (S, T, C, H, W), and which are stand-ins."""
    actions: list[np.ndarray] = []
    episodes, stand_ins = list[np.ndarray](), []
    for suite in suites:
        with make_env(run.settings, suite) as env:
            observations = [env.reset(seed=derive_seed(seed, "episode", 0))[0]]
            for t in range(len(actions) if episodes else steps):
                if not episodes:
                    actions.append(run.agent.act(observations[-1][None])[0])
                if actions[t].shape != env.action_space.shape:
                    raise RunError(f"the suite {suite} does not have the actions of this run.")
                obs, _, terminated, truncated, _ = env.step(actions[t])
                observations.append(obs)
                if terminated or truncated:
                    break
        episodes.append(np.stack(observations))
        stand_ins.append(describe(env).get("stand_in", False))
        if episodes[-1].shape != episodes[0].shape:
            raise RunError(
                f"the suite {suite} does not repeat the episode of {suites[0]}: it must differ in looks only."
            )
    return np.stack(episodes), stand_ins


def relative_change(features: Tensor) -> Tensor:
    """How far (S, T, ...) features move from the first suite to each, over how far they move between its states.

    Both are root mean squares. Without the divisor, features that ignore the state too would look agnostic.
    """
    features = features.flatten(2)
    between_suites = (features - features[0]).square().sum(2).mean(1)
    return (between_suites / (2 * features[0].var(0).sum())).sqrt()


def false_colors(maps: Tensor) -> np.ndarray:
    """(S, C, h, w) maps as RGB, by three principal components that all share, so that like features look alike."""
    pixels = maps.permute(0, 2, 3, 1).flatten(0, 2).numpy()
    colors = np.zeros((len(pixels), 3))
    if np.ptp(pixels, axis=0).any():
        components = PCA(min(3, *pixels.shape), svd_solver="full").fit_transform(pixels)
        colors[:, : components.shape[1]] = components / (5 * components[:, 0].std())
    return (0.5 + colors).clip(0, 1).reshape(len(maps), *maps.shape[2:], 3)


def draw(args: Args) -> Figure:
    run = load_run(args.run_dir, "sac_dmc_ear", args.data_dir)
    settings, encoder = run.settings, run.agent.encoder
    if not run.agent.args.factorize:
        raise RunError(f"{args.run_dir} was trained with --no-factorize, so it has no specific features.")
    gym = is_gym_id(settings.env_id)
    tests = args.suites or (settings.eval_suites if gym else ("color_hard", "video_easy", "video_hard"))
    suites = list(dict.fromkeys([settings.env_id if gym else "clean", *tests]))
    played = [same_states(run, suites, args.steps, args.seed + index) for index in range(args.episodes)]
    episodes, stand_ins = np.concatenate([states for states, _ in played], axis=1), played[0][1]
    inputs = [run.agent.see(torch.from_numpy(episode)) for episode in episodes]
    parts = [encoder.factorize(obs) for obs in inputs]

    channels = episodes.shape[2] // settings.frame_stack
    shown = min(args.shown_step, played[0][0].shape[1] - 1)
    frames = [obs[shown, -channels:].permute(1, 2, 0).numpy() for obs in inputs]
    names = [short_names(settings.env_id, suite)[1] for suite in suites]
    rows = [(run.label, [Cell(*cell) for cell in zip(frames, names, stand_ins, strict=True)])]
    for part, label in PARTS.items():
        features = torch.stack([suite[part] for suite in parts])
        changes = [f"{change:.2f}" for change in relative_change(features)[1:]]
        titles = ["", *(f"change {change}" for change in changes)]
        rows.append((label, [Cell(*cell) for cell in zip(false_colors(features[:, shown]), titles, strict=True)]))
        print(f"{label}:", ", ".join(f"{change} on {name}" for change, name in zip(changes, names[1:], strict=True)))
    return sheet(
        rows,
        f"Colours: each row's first three principal components. Change: the distance from the features on {names[0]},"
        f" over that between two of the {episodes.shape[1]} states; 0 is agnostic.",
    )


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(Args, draw, argv)


if __name__ == "__main__":
    main()
