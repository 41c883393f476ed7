"""Times every algorithm beside its baseline and beside a plain eager version, in interleaved rounds.

python -m benchmark.speed procgen
python -m benchmark.speed control --only sac sar "plain sar"
"""

import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
import tyro
from tabulate import tabulate
from tqdm import tqdm, trange

import ppo_procgen_baselines
import ppo_procgen_sar
import sac_dmc_baselines
import sac_dmc_ear
import sac_dmc_sar
from benchmark import plain


@dataclass
class Args:
    family: tyro.conf.Positional[Literal["procgen", "control"]]
    """PPO iterations on starpilot, or SAC updates on walker-walk"""
    only: tuple[str, ...] = ()
    """the rows to measure; by default all"""
    rounds: int = 3
    """timed rounds, after one that warms up"""
    minibatches: int = 1
    """procgen: minibatches in a rollout; the paper has 8, which takes 8 times as long"""
    updates: int = 4
    """control: updates in a round"""
    preset: Literal["sar", "ear"] = "sar"
    """control: the network that every algorithm gets"""
    batch_size: int = 0
    """the size of a minibatch (a multiple of 64 on procgen); by default the paper's"""
    amp: bool = True
    """use bfloat16 where the device has it; the plain versions never do"""


def ppo_iteration(args: Args, algo: str, is_plain: bool) -> Callable[[], object]:
    script: ModuleType = ppo_procgen_sar if algo == "sar" else ppo_procgen_baselines
    sizes = {"num_steps": (args.batch_size or 2048) // 64 * args.minibatches, "num_minibatches": args.minibatches}
    settings = script.make_args(**sizes, amp=args.amp, **({} if algo == "sar" else {"algo": algo}))
    envs = script.make_envs(settings, "train", settings.num_envs, 0)
    learner = (plain.PlainSAR if is_plain else script.make_learner)(settings, envs.obs_shape, envs.num_actions)
    collector = script.Collector(learner, envs, script.RewardNormalizer(settings.num_envs, settings.gamma))
    return lambda: learner.update(collector.collect()[0], 0)


def sac_updates(args: Args, algo: str, is_plain: bool, folder: str) -> Callable[[], object]:
    script: ModuleType = {"sar": sac_dmc_sar, "ear": sac_dmc_ear}.get(algo, sac_dmc_baselines)
    given: dict[str, Any] = {"algo": algo} if script is sac_dmc_baselines else {}
    given |= {"preset": args.preset, "batch_size": args.batch_size or 128, "buffer_size": 1000, "run_dir": folder}
    settings = script.make_args(**given, amp=args.amp, fast_render=True)
    with script.make_env(settings, "clean") as env:
        obs = env.reset(seed=0)[0]
        spaces = obs.shape, env.action_space.shape[0]
        learner = script.make_learner(settings, *spaces)
        replay = script.Replay(settings, spaces, learner.device)
        for step in range(200):
            next_obs, reward, *_ = env.step(action := env.action_space.sample())
            replay.add(obs, action, reward, next_obs, terminated=False, first=step == 0)
    learner.load_data()
    learner.updates = 0  # past VAI's first two stages
    if is_plain:
        plain.make_plain(learner).args.compile = False
    update = plain.plain_sac_update if is_plain else type(learner).update
    return lambda: [update(learner, replay) for _ in range(args.updates)]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main(args: Args) -> None:
    procgen = args.family == "procgen"
    names = [*(ppo_procgen_baselines if procgen else sac_dmc_baselines).ALGORITHMS, "sar"]
    names += ["plain sar"] if procgen else ["ear", "plain sac", "plain sar", "plain ear"]
    if unknown := set(args.only) - set(names):
        sys.exit(f"error: unknown rows {sorted(unknown)}. Choose from {names}.")
    if min(args.rounds, args.minibatches, args.updates) < 1:
        sys.exit("error: --rounds, --minibatches and --updates must be above 0.")
    base, work = names[0], {}
    torch.set_flush_denormal(True)
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")
    torch.backends.cuda.matmul.allow_tf32 = args.amp
    with tempfile.TemporaryDirectory() as folder:
        for name in tqdm(dict.fromkeys([base, *(args.only or names)]), "warming up"):
            algo, is_plain = name.removeprefix("plain "), name.startswith("plain ")
            work[name] = ppo_iteration(args, algo, is_plain) if procgen else sac_updates(args, algo, is_plain, folder)
            for _ in range(3 if torch.cuda.is_available() else 1):  # CUDA graphs record on a later call
                seconds(work[name])
        rounds = [{name: seconds(job) for name, job in work.items()} for _ in trange(args.rounds, desc="rounds")]

    def ratio(slow: str, fast: str) -> float | None:
        return statistics.median(times[slow] / times[fast] for times in rounds) if slow in work else None

    amount = (args.batch_size or 2048) * args.minibatches if procgen else args.updates
    rates = {name: amount / statistics.median(times[name] for times in rounds) for name in work}
    rows = [(name, rates[name], ratio(name, base), ratio(f"plain {name}", name)) for name in work]
    device, dtype = ppo_procgen_sar.device_and_dtype(ppo_procgen_sar.Args(amp=args.amp))
    print(f"{device}, {dtype}, {torch.get_num_threads()} threads, median of {args.rounds} rounds\n")
    headers = "", "steps/s" if procgen else "updates/s", f"time / {base}'s", "speed / plain"
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
