"""Times whole training: every algorithm beside its baseline, a plain version and a short edition, in turns.

python -m benchmark.speed procgen
python -m benchmark.speed control --only sac sar "plain sar" "overlapped sac"
"""

import dataclasses
import functools
import re
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

import torch
import tyro
from tabulate import tabulate
from tqdm import tqdm, trange

from . import plain
from .common import exit_on_error
from .short import ShortTrial
from .trial import ALGORITHMS, Trial, is_ppo, require_known, synchronize

PHASES = ("acting", "stepping", "rendering", "updating", "testing")


@dataclass
class Args:
    family: tyro.conf.Positional[Literal["procgen", "control"]]
    """PPO on starpilot, or SAC on walker-walk"""
    only: tuple[str, ...] = ()
    """the rows to measure; by default all"""
    rounds: int = 3
    """timed rounds, after one that warms up"""
    minibatches: int = 1
    """procgen: minibatches in a rollout; the paper has 8, which takes 8 times as long"""
    updates: int = 4
    """control: steps in a round, each with its update"""
    preset: Literal["sar", "ear"] = "sar"
    """control: the network that every algorithm gets"""
    batch_size: int = 0
    """the size of a minibatch (a multiple of 64 on procgen); by default the paper's"""
    amp: bool = True
    """use bfloat16 where the device has it; the plain versions never do"""
    flags: str = ""
    """more flags for every script, as in --flags='--fast-render --hidden-dim 256'"""


def make_trial(args: Args, name: str) -> Any:
    kind, _, algo = name.rpartition(" ")
    script, flags = ALGORITHMS[{"procgen": "sar_ppo", "control": "sar_sac"}[args.family] if algo == "sar" else algo]
    if is_ppo(script):
        steps = (args.batch_size or 2048) // 64 * args.minibatches
        sizes = f"--num-steps {steps} --num-minibatches {args.minibatches}"
    else:
        sizes = f"--preset {args.preset} --batch-size {args.batch_size or 128} --buffer-size 1000"
    sizes += " --no-amp" * (not args.amp) + {
        "plain": " --no-compile",
        "short": " --no-compile",
        "overlapped": " --overlap",
    }.get(kind, "")
    script.prepare_machine(settings := script.parse_args([*flags, *sizes.split(), *shlex.split(args.flags)]))
    if kind == "short":
        return ShortTrial(script, settings)
    trial = Trial(script, settings, plain.PlainSAR if kind == "plain" and is_ppo(script) else None)
    if not is_ppo(script):
        trial.learner.updates = 0  # past VAI's first two stages
        if kind == "plain":
            trial.learner.update = functools.partial(plain.plain_sac_update, plain.make_plain(trial.learner))
    return trial


def warm_trial(args: Args, name: str) -> Any:
    trial = make_trial(args, name)
    for _ in range((8 if name == "ucb_drac" else 1) * 4 if trial.args.compile else 1):  # graphs record late
        trial.round(args.updates)
    return trial


def ppo_iteration(args: Args, algo: str, is_plain: bool) -> Callable[[], object]:
    return make_trial(dataclasses.replace(args, family="procgen"), "plain " * is_plain + algo).round


def sac_updates(args: Args, algo: str, is_plain: bool, folder: str = "") -> Callable[[], object]:
    """The updates of a round alone, to profile them."""
    trial = make_trial(dataclasses.replace(args, family="control"), "plain " * is_plain + algo)
    return lambda: [trial.learner.update(trial.replay) for _ in range(args.updates)]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def testing_seconds(trial: Trial) -> float:
    """What a whole run's tests cost for each step of training, scaled up from one short test on the training suite."""
    script, args, agent = trial.script, trial.args, trial.learner.agent
    periodic = (args.total_timesteps - 1) // args.eval_every if args.eval_every else 0
    episodes, played = periodic * min(10, args.eval_episodes) + args.eval_episodes, min(10, args.eval_episodes)
    if is_ppo(script):
        total = episodes / played * seconds(lambda: script.evaluate(agent, args, "train", played, 0))
    else:
        steps, starts = 4, list[float]()
        short = dataclasses.replace(args, episode_length=steps * args.action_repeat)
        with mock.patch.object(script, "stop_if_asked", lambda: starts.append(time.perf_counter())):  # once a step
            whole = seconds(lambda: script.evaluate(agent, short, "clean", played, 0))
        playing = statistics.median(starts[i + 1] - starts[i] for i in range(len(starts) - 1)) * len(starts)
        total = (periodic + 1) * max(0, whole - playing)  # opening and closing the environments
        total += playing * episodes / played * args.episode_length / short.episode_length
    return total * len(args.eval_suites) / args.total_timesteps


def measure(args: Args, names: list[str]) -> None:
    trials, tests = {}, {}
    for name in tqdm(names, "warming up", disable=None):
        trial = trials[name] = warm_trial(args, name)
        if isinstance(trial, Trial):
            tests[name] = testing_seconds(trial)
            trial.time_phases()
    rounds: list[dict[str, dict[str, Any]]] = []
    for _ in trange(args.rounds, desc="rounds", disable=None):
        rounds.append({})
        for name, trial in trials.items():
            trial.seconds.clear()
            whole = seconds(functools.partial(trial.round, args.updates))
            rounds[-1][name] = dict(trial.seconds) | {"whole": whole}

    def ratio(slow: str, fast: str, phase: str) -> float | None:
        return statistics.median(each[slow][phase] / each[fast][phase] for each in rounds) if slow in trials else None

    base, rows = names[0], []
    for name, trial in trials.items():
        steps = trial.args.num_envs * trial.args.num_steps if args.family == "procgen" else args.updates
        spent = {phase: statistics.median(each[name][phase] for each in rounds) / steps for phase in rounds[0][name]}
        if name in tests:
            spent |= {"testing": tests[name], "stepping": spent["stepping"] - spent.get("rendering", 0)}
        whole = spent["whole"] + tests.get(name, 0)
        shares = [f"{spent[phase] / whole:.1%}" if phase in spent else None for phase in PHASES]
        ratios = [ratio(name, base, phase) for phase in ("whole", "updating")]
        ratios += [ratio(f"{kind} {name}", name, "whole") for kind in ("plain", "short")]
        rows.append((name, 1 / whole, *shares, *ratios))
        trial.close()
    learner = trials[base].learner
    print(f"{learner.device}, {learner.dtype}, {torch.get_num_threads()} threads, median of {args.rounds} rounds.")
    print("The ratios leave testing out. Procgen renders as it steps. With overlap, shares add up to more than 1.\n")
    headers = "", "steps/s", *PHASES, f"time / {base}'s", f"update / {base}'s", "speed / plain", "speed / short"
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args, description=__doc__)
    procgen = args.family == "procgen"
    names = [re.sub("sar_.*", "sar", name) for name, (script, _) in ALGORITHMS.items() if is_ppo(script) == procgen]
    names += ["plain sar", "short sar"]
    if not procgen:
        names += ["overlapped sac", "plain sac", "plain ear", "short ear"]
    require_known(args.only, names)
    if min(args.rounds, args.minibatches, args.updates) < 1:
        sys.exit("error: --rounds, --minibatches and --updates must be above 0.")
    with exit_on_error():
        measure(args, list(dict.fromkeys([names[0], *(args.only or names)])))


if __name__ == "__main__":
    main()
