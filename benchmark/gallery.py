"""What the training and test suites look like (Fig. 2 and S2 of SAR, Fig. 4 and 6 of EAR).

python -m benchmark.gallery --tasks walker-walk starpilot DrawerOpen
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

import ppo_procgen_baselines as procgen

from .analysis import Cell, play, run_tool, sheet
from .evaluate import RandomAgent
from .names import identity

CONTROL_SUITES = {
    "clean": "clean (training)",
    **{suite: f"SAR: {suite}" for suite in ("moderate", "hard")},
    **{suite: f"EAR: {suite}" for suite in ("color_hard", "video_easy")},
    "dmcgb_distracting:0.2": "EAR: distracting 0.2",
    "video_hard": "video_hard",
}
DRAWER_TASKS = {"draweropen": "DrawerOpen", "drawerclose": "DrawerClose"}
TEXTURES = ("Grid", "Black", "Blanket", "Fabric", "Metal", "Marble", "Wood")


@dataclass
class Args:
    """Show tasks under their training and test suites. No run is needed."""

    tasks: tuple[str, ...] = ("walker-walk", "cartpole-swingup", "DrawerOpen")
    """DeepMind Control tasks, Procgen games, DrawerOpen or DrawerClose"""
    suites: tuple[str, ...] | None = None
    """control suites, train and test on Procgen, or DrawerWorld's textures; by default those of the papers"""
    episodes: int = 1
    """episodes of each suite; with more than one, each suite gets a row"""
    image_size: int = 100
    """the side of a control task's frames"""
    data_dir: Path | None = None
    """a folder with any of DAVIS/, video_easy/ and video_hard/; a stand-in replaces the others"""
    seed: int = 1
    """chooses the levels, poses and distractions"""
    out: Path = Path("reports/gallery.png")
    """the picture"""


def is_game(task: str) -> bool:
    return identity(task) in procgen.GAMES


def default_suites(task: str) -> Sequence[str]:
    """The suite that a task trains on, then those that it is tested on."""
    return ("train", "test") if is_game(task) else TEXTURES if identity(task) in DRAWER_TASKS else list(CONTROL_SUITES)


def game_cells(task: str, suite: str, count: int, seed: int) -> list[Cell]:
    """A frame of each of `count` random episodes, late enough for enemies to have come."""
    player = RandomAgent(procgen.ProcgenEnvs.num_actions, discrete=True, seed=seed)
    episodes = play(player, procgen.make_args(env_id=identity(task)), suite, count, steps=40, seed=seed)
    return [Cell(episode.frames[-1]) for episode in episodes]


def control_cells(task: str, suite: str, count: int, seed: int, size: int, data_dir: Path | None) -> list[Cell]:
    """The first frame of each of `count` episodes. One seed gives the same poses in every suite."""
    import sac_dmc_baselines as control  # here, so that Procgen alone needs no OpenCV

    if drawer := DRAWER_TASKS.get(identity(task)):
        if suite.title() not in TEXTURES:
            raise control.RunError(f"unknown texture {suite!r} for {drawer}. Use {', '.join(TEXTURES)}.")
        task = suite = f"benchmark.drawerworld:{drawer}-{suite.title()}-v0"
    try:
        task = control.canonical_env_id(task)
    except control.RunError as error:
        raise control.RunError(f"{error}{control.suggestion(task, [*procgen.GAMES, *DRAWER_TASKS.values()])}") from None
    settings = control.make_args(env_id=task, image_size=size, frame_stack=1, data_dir=str(data_dir or ""))
    with control.make_env(settings, suite) as env:
        frames = [env.reset(seed=None if i else control.derive_seed(seed, "gallery", 0))[0] for i in range(count)]
    return [Cell(frame.transpose(1, 2, 0), stand_in=control.describe(env).get("stand_in", False)) for frame in frames]


def cells_of(task: str, suite: str, args: Args) -> list[Cell]:
    if is_game(task):
        return game_cells(task, suite, args.episodes, args.seed)
    return control_cells(task, suite, args.episodes, args.seed, args.image_size, args.data_dir)


def draw(args: Args) -> Figure:
    rows = []
    for task in args.tasks:
        suites = {suite: cells_of(task, suite, args) for suite in args.suites or default_suites(task)}
        titled = {CONTROL_SUITES.get(suite, suite): cells for suite, cells in suites.items()}
        if args.episodes == 1:
            rows.append((task, [cell._replace(title=title) for title, (cell,) in titled.items()]))
        else:
            rows += [(f"{task}\n{title}", cells) for title, cells in titled.items()]
    return sheet(rows)


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(Args, draw, argv)


if __name__ == "__main__":
    main()
