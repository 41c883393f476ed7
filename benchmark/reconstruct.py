"""What a PPO agent's features keep of a frame, as a decoder trained on them draws it (Fig. 4 and S6 of SAR).

    python -m benchmark.reconstruct --runs runs/ppo runs/sar

The decoder learns on the training levels, and is shown and scored on other episodes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

from .analysis import Cell, Layer, Trained, features, load_ppo_runs, play, ppo_suite, run_tool, sheet
from .common import check_memory


@dataclass
class Args:
    """Train a decoder on each agent's frozen features, and show what it rebuilds."""

    runs: tuple[Path, ...]
    """folders of PPO runs on one game; the first plays, and each gets a decoder and a row"""
    levels: Literal["train", "test"] = "test"
    """where the shown frames come from"""
    episodes: int = 2
    """episodes to show"""
    consecutive: int = 3
    """frames to show from the middle of each"""
    steps: int = 100
    """the most frames of an episode"""
    layer: Layer = "block2"
    """the features: the map of the second or the last IMPALA block, or the 256 numbers that the heads read"""
    train_episodes: int = 150
    """episodes that the decoder learns from"""
    updates: int = 2000
    """updates of each decoder"""
    batch_size: int = 32
    """frames in an update"""
    seed: int = 1
    """chooses the levels, the actions and the decoder's first weights"""
    out: Path = Path("reports/reconstruction.png")
    """the picture"""


class Decoder(nn.Module):
    """Standardises each channel of features like `codes`, then doubles their sides up to the frame's."""

    def __init__(self, codes: Tensor, frame_shape: Sequence[int]) -> None:
        super().__init__()
        spread, self.mean = torch.std_mean(codes, [0, *range(2, codes.dim())], correction=0, keepdim=True)
        self.scale = spread + 0.1 * spread.mean() + 1e-8  # a channel that is silent here may fire on other levels
        self.height, self.width, channels = frame_shape
        if codes.dim() == 2:
            shape = 64, math.ceil(self.height / 8), math.ceil(self.width / 8)
            layers = [nn.Linear(codes.shape[1], math.prod(shape)), nn.Unflatten(1, shape)]
        else:
            shape, layers = (64, codes.shape[2], codes.shape[3]), [nn.Conv2d(codes.shape[1], 64, 3, padding=1)]
        doublings = max(1, math.ceil(math.log2(max(self.height / shape[1], self.width / shape[2]))))
        for inputs, outputs in itertools.pairwise([64, *[32] * (doublings - 1), channels]):
            layers += nn.ReLU(), nn.Conv2d(inputs, 4 * outputs, 3, padding=1), nn.PixelShuffle(2)
        self.net = nn.Sequential(*layers)

    def forward(self, codes: Tensor) -> Tensor:
        frames = self.net((codes - self.mean) / self.scale).sigmoid()
        return frames[..., : self.height, : self.width].permute(0, 2, 3, 1)  # (B, H, W, C) in [0, 1]


def fit_decoder(codes: Tensor, frames: np.ndarray, args: Args) -> Decoder:
    torch.manual_seed(args.seed)  # every agent's decoder gets the same start and the same batches
    decoder, targets = Decoder(codes, frames.shape[1:]), torch.from_numpy(frames)
    optimizer = torch.optim.Adam(decoder.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.updates)
    for _ in trange(args.updates, unit="update", leave=False):
        batch = torch.randint(len(codes), (args.batch_size,))
        optimizer.zero_grad()
        F.mse_loss(decoder(codes[batch]), targets[batch] / 255).backward()
        optimizer.step()
        schedule.step()
    return decoder.requires_grad_(False)


def rebuild(run: Trained, seen: np.ndarray, unseen: np.ndarray, args: Args) -> np.ndarray:
    """The `unseen` frames in [0, 1], from the run's features, by a decoder that has learned from `seen`."""
    decoder = fit_decoder(features(run.agent, seen, args.layer), seen, args)
    return torch.cat([decoder(codes) for codes in features(run.agent, unseen, args.layer).split(256)]).numpy()


def draw(args: Args) -> Figure:
    runs = load_ppo_runs(args.runs)
    _, player, settings = runs[0]
    suite = ppo_suite(settings, args.levels)
    episodes = play(player, settings, suite, args.episodes, args.steps, args.seed)
    unseen = np.concatenate([episode.frames for episode in episodes])
    needed = args.train_episodes * args.steps * (unseen[0].nbytes + features(player, unseen[:1], args.layer).nbytes)
    check_memory(2 * needed, torch.device("cpu"), "lower --train-episodes or --steps")
    training = play(player, settings, ppo_suite(settings, "train"), args.train_episodes, args.steps, args.seed + 1)
    seen = np.concatenate([episode.frames for episode in training])

    shown, start = list[int](), 0
    for _, frames in episodes:
        middle = max(0, (len(frames) - args.consecutive) // 2)
        shown += range(start, start + len(frames))[middle : middle + args.consecutive]
        start += len(frames)
    rows = [(f"{settings.env_id}\n{suite}", [Cell(frame) for frame in unseen[shown]])]
    guesses = [("the mean training frame", seen.mean(0) / 255)]
    for run in runs:
        rebuilt = rebuild(run, seen, unseen, args)
        rows.append((run.label, [Cell(frame) for frame in rebuilt[shown]]))
        guesses.append((run.label.replace("\n", ", "), rebuilt))
    errors = "; ".join(f"{np.mean((guess - unseen / 255) ** 2):.4f} for {name}" for name, guess in guesses)
    caption = f"Decoded from {args.layer} after {args.updates:,} updates on {len(seen):,} frames."
    print(caption := f"{caption} Mean squared error on {len(unseen):,} other frames: {errors}.")
    return sheet(rows, caption)


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(Args, draw, argv)


if __name__ == "__main__":
    main()
