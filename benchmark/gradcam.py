"""Where PPO agents look, by Grad-CAM on the same frames (Fig. 4 of SAR).

Selvaraju et al., "Grad-CAM: Visual Explanations from Deep Networks via Gradient-based Localization", ICCV 2017.

    python -m benchmark.gradcam --runs runs/ppo runs/sar
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from .analysis import Cell, activations, as_rgb, load_ppo_runs, play, ppo_suite, run_tool, sheet


@dataclass
class Args:
    """Show where each agent looks, on the same frames."""

    runs: tuple[Path, ...]
    """folders of PPO runs on one game; the first plays, and each gets a row"""
    levels: Literal["train", "test"] = "test"
    """where the frames come from"""
    episodes: int = 6
    """episodes to show the middle frame of"""
    steps: int = 200
    """the most frames of an episode"""
    layer: Literal["block2", "block3"] = "block3"
    """the feature map to explain: that of the second or the last IMPALA block"""
    target: Literal["action", "value"] = "action"
    """what to explain: the log-probability of the agent's likeliest action, or its value"""
    seed: int = 1
    """chooses the levels and the actions"""
    out: Path = Path("reports/gradcam.png")
    """the picture"""


def grad_cam(agent: Any, frames: np.ndarray, layer: str, target: str) -> Tensor:
    """ReLU(Σ_k α_k A_k), where α_k is the target's mean gradient over channel k of the map A: (B, h, w)."""
    layers = activations(agent, frames, grad=True)
    log_pi, value = agent.heads(layers["embedding"])
    score = value if target == "value" else log_pi.max(1).values
    (gradient,) = torch.autograd.grad(score.sum(), layers[layer])
    return (gradient.mean((2, 3), keepdim=True) * layers[layer].detach()).sum(1).relu()


def overlay(frame: np.ndarray, cam: Tensor) -> Cell:
    """The map, stretched to its own range, in colour over the frame in grey."""
    heat = F.interpolate(cam[None, None], frame.shape[:2], mode="bilinear")[0, 0].numpy()
    colors = matplotlib.colormaps["turbo"]((heat - heat.min()) / (np.ptp(heat) or 1))[..., :3]
    image = 0.5 * colors + 0.5 * as_rgb(frame).mean(2, keepdims=True) / 255
    return Cell(image, "" if heat.any() else "no positive evidence")


def draw(args: Args) -> Figure:
    runs = load_ppo_runs(args.runs)
    _, player, settings = runs[0]
    suite = ppo_suite(settings, args.levels)
    episodes = play(player, settings, suite, args.episodes, args.steps, args.seed)
    frames = np.stack([episode.frames[len(episode.frames) // 2] for episode in episodes])
    rows = [(f"{settings.env_id}\n{suite}", [Cell(frame) for frame in frames])]
    for run in runs:
        cams = grad_cam(run.agent, frames, args.layer, args.target)
        rows.append((run.label, [overlay(frame, cam) for frame, cam in zip(frames, cams, strict=True)]))
    return sheet(rows, f"Grad-CAM of the {args.target} at {args.layer}. Each map spans its own range, blue to red.")


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(Args, draw, argv)


if __name__ == "__main__":
    main()
