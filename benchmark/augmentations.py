"""The augmentations that the scripts train with, on frames of a task (Fig. S1 of SAR).

python -m benchmark.augmentations --task coinrun --only translate color_cutout
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ppo_procgen_baselines import AUGMENTATIONS, RunError

from . import gallery
from .analysis import Cell, run_tool, sheet

Augmentations = dict[str, Callable[[Tensor], Tensor]]  # of (B, 3, H, W) frames in [0, 255]


@dataclass
class Args:
    """Show frames beside their augmented versions. No run is needed."""

    task: str = "coinrun"
    """a Procgen game, a DeepMind Control task, DrawerOpen or DrawerClose"""
    only: tuple[str, ...] | None = None
    """the augmentations to show; by default all that the task's scripts have"""
    episodes: int = 3
    """episodes to show a frame of"""
    data_dir: Path | None = None
    """a folder with places/, for the overlay; a stand-in replaces it"""
    seed: int = 1
    """chooses the frames and the augmentations' draws"""
    out: Path = Path("reports/augmentations.png")
    """the picture"""


def control_augmentations(data_dir: Path | None) -> tuple[Augmentations, bool]:
    """What the SAC scripts do to frames of 100 pixels, and whether the overlay is a stand-in."""
    import sac_dmc_baselines as control  # here, so that Procgen alone needs no OpenCV
    import sac_dmc_ear as ear

    places = control.Places()
    about = places.load(control.Args(data_dir=str(data_dir or "")), 100, torch.device("cpu"))
    return {
        "none": lambda obs: obs,
        "crop": lambda obs: control.augment(obs, "crop", 84),
        "shift": lambda obs: control.augment(obs, "shift", 100),
        "random_box": lambda obs: 255 * ear.random_box(obs[:, None] / 255, ear.Args.aug_strength)[:, 0],
        "color_jitter": lambda obs: 255 * ear.color_jitter(obs[:, None] / 255, ear.Args.aug_strength)[:, 0],
        "random_conv": lambda obs: 255 * control.random_convolution(obs / 255, stack=1),
        "overlay": lambda obs: 255 * places.blend(obs / 255),
    }, about["stand_in"]


def draw(args: Args) -> Figure:
    source = gallery.Args(episodes=args.episodes, seed=args.seed)
    cells = gallery.cells_of(args.task, gallery.default_suites(args.task)[0], source)
    known, stand_in = (AUGMENTATIONS, False) if gallery.is_game(args.task) else control_augmentations(args.data_dir)
    if unknown := [name for name in args.only or () if name not in known]:
        raise RunError(f"unknown augmentation {unknown[0]!r} for {args.task}. Use {', '.join(known)}.")
    obs = torch.from_numpy(np.stack([cell.image for cell in cells])).permute(0, 3, 1, 2).contiguous()
    columns = []
    for name in dict.fromkeys(["none", *(args.only or known)]):
        images = known[name](obs).float().round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
        titles = [name] + [""] * (len(images) - 1)
        columns.append([Cell(*cell, stand_in and name == "overlay") for cell in zip(images, titles, strict=True)])
    return sheet([(args.task, row) for row in zip(*columns, strict=True)])


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(Args, draw, argv)


if __name__ == "__main__":
    main()
