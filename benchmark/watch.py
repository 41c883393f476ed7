"""Shows agents under each shift, or on unseen levels, side by side, as an animated GIF.

python -m benchmark.watch
python -m benchmark.watch --runs runs/starpilot --size 128
"""

import dataclasses
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import cv2
import imageio.v3 as iio
import numpy as np
import tyro

import ppo_procgen_baselines as ppo
import sac_dmc_baselines as sac

from . import analysis, scripts
from .common import derive_seed, exit_on_error

AGENTS = Path(__file__).with_name("agents")
LINE = 16  # pixels for a line of text


@dataclasses.dataclass
class Args:
    """Play one episode of each agent in each suite."""

    runs: tuple[Path, ...] = tuple(AGENTS / f"finger_{name}" for name in ("drq", "sar", "ear", "recipe"))
    """the folders of runs or of exported agents, a row for each; by default the four that ship for finger-spin"""
    suites: tuple[str, ...] = ("clean", "color_hard", "video_easy", "video_hard", "moderate", "shift_hard")
    """a column for each; on Procgen, `train` or `test`, and by default as many `test` levels"""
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


def labelled(frame: np.ndarray, title: str, score: str, size: int) -> np.ndarray:
    frame = cv2.resize(analysis.as_rgb(frame), (size, size), interpolation=cv2.INTER_NEAREST)
    picture = np.pad(frame, [(2 * LINE, 2), (1, 1), (0, 0)])
    write(picture, title, 0)
    write(picture, score, 1)
    return picture


def level(run: analysis.Trained, suite: str, column: int, args: Args) -> list[np.ndarray]:
    """An episode of a PPO agent. The seed and the column choose its level."""
    pictures, total, seed = list[np.ndarray](), 0.0, derive_seed(args.seed, suite, column)
    with closing(ppo.make_envs(run.settings, suite, 1, seed)) as envs, ppo.own_random_stream(seed):
        step = envs.reset()
        title = f"{suite} level {step.level[0]:.0f}"
        for _ in range(args.steps + 1):
            pictures.append(labelled(step.obs[0], title, f"{run.settings.exp_name}: {total:.0f}", args.size))
            step = envs.step(run.agent.act(step.obs))
            total += step.reward[0]
            if step.done[0]:
                break
    print(f"{run.settings.exp_name}, {title}: return {total:.0f}", flush=True)
    return pictures


def episode(run: analysis.Trained, suite: str, args: Args) -> list[np.ndarray]:
    """What the agent sees, under its name, the suite's and its return so far. A failure dims the last picture."""
    policy = run.agent.for_episode() if hasattr(run.agent, "for_episode") else run.agent
    pictures, total, failed, over = list[np.ndarray](), 0.0, False, False
    with sac.make_env(run.settings, suite) as env, sac.own_random_stream(args.seed):
        obs, stand_in = env.reset(seed=args.seed)[0], sac.describe(env).get("stand_in", False)
        while True:
            frame = env.frames[-1].transpose(1, 2, 0) // (3 if failed else 1)
            pictures.append(labelled(frame, suite + "*" * stand_in, f"{run.settings.exp_name}: {total:.0f}", args.size))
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
    family = scripts.open_checkpoint(scripts.run_folder(args.runs[0]))["script"][:4]
    runs = [analysis.load_run(path, family, args.data_dir) for path in args.runs]
    if family == "ppo_":
        unseen = [analysis.ppo_suite(runs[0].settings, "test")] * len(args.suites)
        suites = unseen if args.suites == Args.suites else args.suites
        grid = [[level(run, suite, column, args) for column, suite in enumerate(suites)] for run in runs]
    else:
        grid = [[episode(run, suite, args) for suite in args.suites] for run in runs]
    length = max(len(pictures) for row in grid for pictures in row)
    frames = [
        np.vstack([np.hstack([cell[min(t, len(cell) - 1)] for cell in row]) for row in grid]) for t in range(length)
    ]
    (out := args.out.expanduser()).parent.mkdir(parents=True, exist_ok=True)
    milliseconds = 70 if family == "ppo_" else 120  # Procgen runs at 15 frames a second
    iio.imwrite(out, frames, extension=".gif", duration=[milliseconds] * (length - 1) + [2000], loop=0)
    print(f"Wrote {out}. In it, * marks stand-in data.")


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_error():
        watch(tyro.cli(Args, args=argv))


if __name__ == "__main__":
    main()
