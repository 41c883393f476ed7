"""What the analyses share: trained agents, the frames that they meet, sheets of pictures and the command line."""

import dataclasses
import textwrap
from collections.abc import Callable, Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib.style
import numpy as np
import torch
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ppo_procgen_baselines import make_envs

from . import evaluate, scripts
from .common import GAMES, RunError, check_ranges, derive_seed, exit_on_error, flag
from .plots import STYLE
from .runs import DAMAGE

Layer = Literal["block2", "block3", "embedding"]
CELL, GAP, LINE = 200, 6, 24  # pixels: a picture's side, the space beside it, a line of text
FORMATS = (".png", ".pdf", ".svg", ".jpg")

# ---------------------------------------- Agents ----------------------------------------


class Trained(NamedTuple):
    label: str
    agent: Any
    settings: Any  # as the Args of the script that has every suite


def load_run(run_dir: Path, family: str, data_dir: Path | None = None) -> Trained:
    """The frozen agent of a run whose script's name starts with `family`."""
    run_dir = scripts.run_folder(run_dir)
    try:
        checkpoint = evaluate.open_checkpoint(run_dir)
        if not (script := checkpoint["script"]).startswith(family):
            wanted = " or ".join(f"{name}.py" for name in evaluate.SCRIPTS if name.startswith(family))
            raise RunError(f"{run_dir} is a run of {script}.py, and this analysis needs one of {wanted}.")
        agent = scripts.script_of(checkpoint, run_dir).load_agent(run_dir).requires_grad_(False)
        _, settings = evaluate.tester_of(checkpoint, evaluate.Args(run_dir, (), data_dir=data_dir))
        label = f"{settings.exp_name}\nseed {settings.seed}, step {checkpoint['global_step']:,}"
    except (*DAMAGE, RuntimeError) as error:
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        raise RunError(f"cannot load the checkpoint in {run_dir} ({cause}).") from error
    return Trained(label, agent, settings)


def load_ppo_runs(run_dirs: Sequence[Path]) -> list[Trained]:
    """Runs on one game, with the same split of its levels, so that a frame is new to all of them or to none."""
    runs = [load_run(run_dir, "ppo_") for run_dir in run_dirs]
    for name in ("env_id", "distribution_mode", "num_levels"):
        values = [getattr(run.settings, name) for run in runs]
        if len(set(values)) > 1:
            found = ", ".join(f"{run_dir} has {value}" for run_dir, value in zip(run_dirs, values, strict=True))
            raise RunError(f"the runs must share their {flag(name)}, but {found}.")
    return runs


def activations(agent: Any, frames: np.ndarray, grad: bool = False) -> dict[str, Tensor]:
    """Each `Layer` of a PPO agent for uint8 (B, H, W, C) frames, with no style mixing, as at test time."""
    block2 = agent.encode(torch.from_numpy(frames).permute(0, 3, 1, 2)).requires_grad_(grad)  # (B, 32, 16, 16)
    block3 = agent.late[:2](block2)  # (B, 32, 8, 8)
    return {"block2": block2, "block3": block3, "embedding": agent.late[2:](block3)}


@torch.no_grad()
def features(agent: Any, frames: np.ndarray, layer: Layer) -> Tensor:
    """One layer's activations for any number of frames."""
    return torch.cat([activations(agent, frames[i : i + 256])[layer] for i in range(0, len(frames), 256)])


# ---------------------------------------- Frames ----------------------------------------


class Episode(NamedTuple):
    level: int
    frames: np.ndarray  # (T, H, W, C), uint8


def ppo_suite(settings: Any, levels: str) -> str:
    """A Gymnasium environment has no levels to split, so it stands for both sides."""
    return levels if settings.env_id in GAMES else settings.env_id


def play(agent: Any, settings: Any, suite: str, count: int, steps: int, seed: int) -> list[Episode]:
    """The first `steps` frames of `count` episodes, or as many as each has."""
    envs = make_envs(settings, suite, count, derive_seed(seed, suite, 0))
    step = envs.reset()
    levels, frames = step.level.tolist(), [[frame.copy()] for frame in step.obs]
    actions, alive = np.zeros(count, int), np.ones(count, bool)
    for _ in range(steps - 1):
        actions[alive] = agent.act(step.obs[alive])
        step = envs.step(actions)
        alive &= ~step.done
        if not alive.any():
            break
        for index in np.flatnonzero(alive):
            frames[index].append(step.obs[index].copy())
    envs.close()
    return [Episode(int(level), np.stack(episode)) for level, episode in zip(levels, frames, strict=True)]


def as_rgb(frame: np.ndarray) -> np.ndarray:
    """An (H, W, C) frame as it is if it has three channels, and else its last channel in grey."""
    return frame if frame.shape[2] == 3 else frame[..., [-1, -1, -1]]


# ---------------------------------------- Pictures ----------------------------------------


class Cell(NamedTuple):
    image: np.ndarray  # (H, W, C), uint8 or in [0, 1]
    title: str = ""
    stand_in: bool = False


def show(axes: Axes, cell: Cell) -> None:
    axes.imshow(as_rgb(cell.image), interpolation="nearest")
    axes.set_axis_off()
    axes.set_title(cell.title, fontsize=11, pad=4)
    if cell.stand_in:
        box = {"facecolor": "black", "edgecolor": "none", "pad": 2}
        axes.text(0.97, 0.04, "stand-in", color="white", size=10, ha="right", bbox=box, transform=axes.transAxes)


def fitted(text: str, width: int) -> str:
    """`text` with each of its lines cut to `width` characters."""
    return "\n".join(line if len(line) <= width else line[: width - 1] + "…" for line in text.splitlines())


def sheet(rows: Sequence[tuple[str, Sequence[Cell]]], caption: str = "") -> Figure:
    """Labelled rows of pictures. It is laid out in whole pixels, which keeps frames sharp and files small."""
    if any(cell.stand_in for _, cells in rows for cell in cells):
        caption += " Stand-in: built-in data takes the place of the benchmark's videos, images or textures."
    left = GAP + LINE * max(label.count("\n") + 1 for label, _ in rows)
    width = left + (CELL + GAP) * max(len(cells) for _, cells in rows)
    lines = textwrap.wrap(caption.strip(), (width - left) // 8)
    heights = [CELL + GAP + LINE * any(cell.title for cell in cells) for _, cells in rows]
    height = bottom = sum(heights) + GAP + LINE * len(lines)
    figure = Figure((width / 100, height / 100), dpi=100)
    for (label, cells), row_height in zip(rows, heights, strict=True):
        bottom -= row_height
        middle = left / 2 / width, (bottom + CELL / 2) / height
        figure.text(*middle, fitted(label, 25), size=11, rotation=90, ha="center", va="center")
        for column, cell in enumerate(cells):
            box = (left + column * (CELL + GAP)) / width, bottom / height, CELL / width, CELL / height
            show(figure.add_axes(box), cell._replace(title=fitted(cell.title, 25)))
    figure.text(left / width, (bottom - GAP) / height, "\n".join(lines), size=10, color="0.3", va="top")
    return figure


# ---------------------------------------- Command line ----------------------------------------


def prepare(args: Any) -> None:
    """Expands ~ in every path, and refuses bad flags before any work is done."""
    for name, value in dataclasses.asdict(args).items():
        if value == ():
            raise RunError(f"{flag(name)} needs at least one value.")
        if isinstance(value, Path):
            setattr(args, name, Path(expanduser(value)))
        if isinstance(value, tuple) and isinstance(value[0], Path):
            setattr(args, name, tuple(Path(expanduser(path)) for path in value))
    counts = [name for name, value in vars(args).items() if type(value) is int and name != "seed"]
    check_ranges(args, positive=counts, fractions=())
    if args.out.suffix.lower() not in FORMATS or args.out.is_dir():
        raise RunError(f"--out {args.out} must be a file that ends in one of {', '.join(FORMATS)}.")
    args.out.parent.mkdir(parents=True, exist_ok=True)


def run_tool(args_class: type, draw: Callable[[Any], Figure], argv: Sequence[str] | None) -> None:
    """Saves the figure of `draw` as --out."""
    args: Any = tyro.cli(args_class, args=argv)
    with exit_on_error(), matplotlib.style.context(STYLE):
        prepare(args)
        torch.manual_seed(getattr(args, "seed", 0))
        try:
            draw(args).savefig(args.out)
        except ModuleNotFoundError as error:
            cure = "Install the `dmc` extra for control tasks, or `drawerworld` for DrawerWorld."
            raise RunError(f"{error}. {cure}") from error
        print(f"Wrote {args.out}")
