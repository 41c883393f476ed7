"""Shows control agents under each shift, side by side, as an animated GIF.

python -m benchmark.watch
"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import cv2
import imageio.v3 as iio
import numpy as np
import tyro

import sac_dmc_baselines as sac
from benchmark import analysis, scripts

AGENTS = Path(__file__).with_name("agents")
LINE = 16  # pixels for a line of text


@dataclasses.dataclass
class Args:
    """Play one episode of each agent in each suite."""

    runs: tuple[Path, ...] = tuple(AGENTS / name for name in ("sac", "sar", "ear"))
    """the folders of runs or of exported agents, a row for each; by default three of those that ship"""
    suites: tuple[str, ...] = ("clean", "color_hard", "video_easy", "video_hard", "moderate", "shift_hard")
    """a column for each"""
    data_dir: Path | None = None
    """the suites' data; by default each run's own --data-dir"""
    steps: int = 250
    """the most steps to show"""
    size: int = 96
    """the side of each picture, into which the frames that the agent sees are scaled"""
    seed: int = 1
    """chooses the episode and the distractions"""
    out: Path = Path("reports/watch.gif")
    """the animation"""


def write(image: np.ndarray, text: str, line: int) -> None:
    cv2.putText(
        image, text, (3, LINE * (line + 1) - 4), cv2.FONT_HERSHEY_SIMPLEX, 0.36, (255, 255, 255), 1, cv2.LINE_AA
    )


def episode(run: analysis.Trained, suite: str, args: Args) -> list[np.ndarray]:
    """What the agent sees, under its name, the suite's and its return so far. A failure dims the last picture."""
    policy = run.agent.for_episode() if hasattr(run.agent, "for_episode") else run.agent
    pictures, total, failed, over = list[np.ndarray](), 0.0, False, False
    with sac.make_env(run.settings, suite) as env, sac.own_random_stream(args.seed):
        obs, stand_in = env.reset(seed=args.seed)[0], sac.describe(env).get("stand_in", False)
        while True:
            frame = analysis.as_rgb(env.frames[-1].transpose(1, 2, 0)) // (1 + 2 * failed)
            frame = cv2.resize(frame, (args.size, args.size), interpolation=cv2.INTER_NEAREST)
            pictures.append(picture := np.pad(frame, [(2 * LINE, 2), (1, 1), (0, 0)]))
            write(picture, suite + "*" * stand_in, 0)
            write(picture, f"{run.settings.exp_name}: {total:.0f}", 1)
            if over or len(pictures) > args.steps:
                break
            obs, reward, failed, cut, _ = env.step(policy.act(obs[None])[0])
            total, over = total + reward, failed or cut
    print(f"{run.settings.exp_name}, {suite}{' (stand-in)' * stand_in}: return {total:.0f}", flush=True)
    return pictures


def watch(args: Args) -> None:
    sac.check_ranges(args, positive=("steps", "size"), fractions=())  # type: ignore[arg-type]
    if not (args.runs and args.suites) or args.size > 512 or args.out.suffix.lower() != ".gif":
        raise sac.RunError("give at least one run and one suite, a --size of at most 512, and an --out in .gif.")
    runs = [analysis.load_run(path, "sac_", args.data_dir) for path in args.runs]
    grid = [[episode(run, suite, args) for suite in args.suites] for run in runs]
    length = max(len(pictures) for row in grid for pictures in row)
    frames = [
        np.vstack([np.hstack([cell[min(t, len(cell) - 1)] for cell in row]) for row in grid]) for t in range(length)
    ]
    (out := args.out.expanduser()).parent.mkdir(parents=True, exist_ok=True)
    iio.imwrite(out, frames, extension=".gif", duration=[120] * (length - 1) + [2000], loop=0)
    print(f"Wrote {out}. In it, * marks stand-in data.")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        watch(tyro.cli(Args, args=argv))
    except scripts.run_errors() as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
