"""The papers' average rank, and the interval estimates of Agarwal et al., "Deep Reinforcement Learning
at the Edge of the Statistical Precipice", NeurIPS 2021. A sample holds one score for each seed of a task."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

RESAMPLES = 2000
# The returns that count as 0 and 1 in each easy Procgen game.
PROCGEN_RANGES = {
    "bigfish": (1, 40),
    "bossfight": (0.5, 13),
    "caveflyer": (3.5, 12),
    "chaser": (0.5, 13),
    "climber": (2, 12.6),
    "coinrun": (5, 10),
    "dodgeball": (1.5, 19),
    "fruitbot": (-1.5, 32.4),
    "heist": (3.5, 10),
    "jumper": (1, 10),
    "leaper": (1.5, 10),
    "maze": (5, 10),
    "miner": (1.5, 13),
    "ninja": (3.5, 10),
    "plunder": (4.5, 30),
    "starpilot": (2.5, 64),
}


class Estimate(NamedTuple):
    """A value and its 95% interval, which is NaN where a task has one seed."""

    value: float
    low: float
    high: float


def average_rank(means: pd.DataFrame) -> pd.Series:
    """Each column's rank, averaged over the rows that have every column. Ties share the better rank, as in SAR."""
    return means.dropna().rank(axis=1, ascending=False, method="min").mean()


def stratified_bootstrap(statistic: Callable[..., np.ndarray], samples: Sequence[np.ndarray]) -> Estimate:
    """Resamples the seeds within each sample, so that every task keeps its weight."""
    value = float(statistic(*samples, axis=-1))
    if min(map(len, samples)) < 2:
        return Estimate(value, np.nan, np.nan)
    rng = np.random.default_rng(0)
    result = stats.bootstrap(samples, statistic, n_resamples=RESAMPLES, method="percentile", vectorized=True, rng=rng)
    return Estimate(value, *result.confidence_interval)


def interquartile_mean(samples: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs."""

    def statistic(*samples: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis=axis)

    return stratified_bootstrap(statistic, samples)


def mean_over_tasks(samples: Sequence[np.ndarray]) -> Estimate:
    """Each task counts once, however many seeds it has."""
    return stratified_bootstrap(lambda *samples, axis: np.mean([x.mean(axis) for x in samples], 0), samples)


def difference(x: np.ndarray, y: np.ndarray) -> Estimate:
    """The mean of x less that of y, with Welch's interval: a bootstrap of a few seeds would be too narrow."""
    gain, sizes = x.mean() - y.mean(), np.array([len(x), len(y)])
    if sizes.min() < 2:
        return Estimate(gain, np.nan, np.nan)
    variances = np.array([x.var(ddof=1), y.var(ddof=1)]) / sizes  # of the means
    if not variances.any():
        return Estimate(gain, gain, gain)
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return Estimate(gain, *stats.t.interval(0.95, freedom, gain, np.sqrt(variances.sum())))


def win_rate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The share of pairs in which x beats y, a tie counting half: Mann and Whitney's U over its maximum."""
    n, m = x.shape[-1], y.shape[-1]
    ranks = stats.rankdata(np.concatenate([x, y], -1), axis=-1)
    return (ranks[..., :n].sum(-1) - n * (n + 1) / 2) / (n * m)


def probability_of_improvement(xs: Sequence[np.ndarray], ys: Sequence[np.ndarray]) -> Estimate:
    """The chance that a run of x beats a run of y on a task drawn at random."""

    def statistic(*samples: np.ndarray, axis: int) -> np.ndarray:
        return np.mean([win_rate(x, y) for x, y in zip(samples[: len(xs)], samples[len(xs) :], strict=True)], 0)

    return stratified_bootstrap(statistic, [*xs, *ys])
