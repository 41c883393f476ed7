"""Tells whether this machine trains correctly, and how fast.

    python -m benchmark.check                  # every algorithm, on the path that a run would take here
    python -m benchmark.check --only sar_ppo ear --compile
    python -m benchmark.check --script my_sar.py --compile --flags="--my-coef 0.5"

Each algorithm's losses, gradients and steps are compared with plain float32 on the CPU. Its script then
trains, tests, saves and resumes, and a few rounds of training are timed. The status is 1 if any of that fails.
"""

import contextlib
import importlib.util
import multiprocessing
import shlex
import sys
import tempfile
import textwrap
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import tyro
from torch.utils._pytree import tree_flatten

import ppo_procgen_sar
import sac_dmc_sar

from . import scripts
from .common import RunError, exit_on_error
from .reference import Errors, compare
from .trial import ALGORITHMS, Trial, algorithms_of, is_ppo, quiet, require_known, synchronize, without_simulator

TOLERANCES = {torch.float32: Errors(0.002, 0.02, 0.01), torch.bfloat16: Errors(0.1, 0.5, 0.01)}
COLUMNS = "{:<11}{:>9}{:>11}{:>9}{:>9}{:>10}  {}"


@dataclass
class Args:
    """Check every algorithm on this machine."""

    only: tuple[str, ...] = ()
    """the algorithms; by default all"""
    cuda: bool = True
    """use CUDA where there is one"""
    amp: bool = True
    """use bfloat16 where the device has it"""
    compile: bool = field(default_factory=torch.cuda.is_available)
    """use torch.compile; on by default where there is CUDA"""
    batch_size: int = 0
    """SAC's batch, and a sixteenth of PPO's minibatch; by default the papers' 128 on CUDA, and 8 on a CPU"""
    workers: int = 0
    """algorithms at once; by default 1 or, when compiling, one for every two cores and 6 GB, up to 8"""
    script: Path | None = None
    """an edited copy of a script, to check in place of ours"""
    flags: str = ""
    """more flags for each script"""


def algorithms(args: Args) -> dict[str, tuple[ModuleType, list[str]]]:
    if not args.script:
        return ALGORITHMS
    path = args.script.expanduser()
    if not (path.is_file() and scripts.family_of(path)):
        raise RunError(f"{path} is not a copy of one of the five scripts.")
    return algorithms_of(scripts.load_script(path))


@dataclass
class Row:
    name: str
    errors: Errors | None = None
    resumed: bool = False
    rate: float | None = None
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        errors = [f"{error:.0e}" for error in self.errors] if self.errors else ["–"] * 3
        rate = f"{self.rate:.1f}" if self.rate else "–"
        verdict = "FAILED: " + "; ".join(self.failures) if self.failures else "ok"
        return COLUMNS.format(self.name, *errors, "yes" if self.resumed else "no", rate, verdict)


def flags_for(name: str, args: Args, updates: int) -> list[str]:
    """The algorithm's own network, with short episodes and little data."""
    (script, flags), batch = algorithms(args)[name], args.batch_size
    envs = min(64, batch)
    sizes = f"--num-envs {envs} --num-steps {16 * batch // envs} --num-minibatches 1 --update-epochs 1"
    sizes += " --eval-suites test"
    if not is_ppo(script):
        sizes = f"--batch-size {batch} --learning-starts 2 --buffer-size 200 --episode-length 8 --eval-suites clean "
        stages = f"--vai-frames 2 --keypoint-updates {updates} --mask-updates {updates}"
        own = {"vai": f"{stages} --vai-batch-size {max(2, batch // 8)}", "soda": f"--aux-batch-size {2 * batch}"}
        sizes += (own | {"pad": f"--adapt-batch-size {max(1, batch // 4)}"}).get(name, "")
    switches = [f"--{'no-' * (not getattr(args, switch))}{switch}" for switch in ("cuda", "amp", "compile")]
    return [*flags, *sizes.split(), *switches, "--eval-episodes", "2", *shlex.split(args.flags)]


def train_and_resume(script: Any, flags: list[str], steps: int, more_steps: int) -> None:
    """Through the script's own command line. All that a checkpoint holds must come back, and training must go on."""
    restore = script.Run.restore

    def restore_and_verify(run: Any) -> None:
        restore(run)
        stored, now = script.read_checkpoint(run.dir)["state"], {n: part.state_dict() for n, part in run.parts.items()}
        for old, new in zip(tree_flatten(stored)[0], tree_flatten(now)[0], strict=True):
            if not (torch.equal(old, new.cpu()) if torch.is_tensor(old) else old == new):
                raise ValueError("the restored state is not the saved one")

    with tempfile.TemporaryDirectory() as folder, quiet(), mock.patch.object(script.Run, "restore", restore_and_verify):
        checksums = set()
        for total, resume in (steps, []), (more_steps, ["--resume"]):
            with contextlib.redirect_stderr(sys.stdout):  # no progress bar
                script.main([*flags, *resume, "--run-dir", folder, "--total-timesteps", str(total)])
            checksums.add(script.read_checkpoint(folder)["weights"])
        if len(checksums) < 2:
            raise ValueError("the resumed run did not change its weights")


def steps_per_second(trial: Trial, warm_up: int) -> float:
    """With PPO's three epochs, and past VAI's first two stages."""
    steps = trial.args.num_envs * trial.args.num_steps if is_ppo(trial.script) else 2
    if not is_ppo(trial.script):
        trial.learner.updates = 0
    for _ in range(warm_up):
        trial.round(2)
    trial.args.update_epochs = 3
    synchronize()
    start, rounds = time.perf_counter(), 0
    while time.perf_counter() < start + 1:
        trial.round(2)
        synchronize()
        rounds += 1
    return rounds * steps / (time.perf_counter() - start)


def check_one(name: str, args: Args, simulator: bool) -> Row:
    script, row = algorithms(args)[name][0], Row(name)
    # A compiled update is eager at first. CUDA then warms each graph up, records it, and only then replays it.
    updates = (4 if args.cuda else 2) if args.compile else 1
    flags = flags_for(name, args, updates)

    def trial() -> contextlib.closing[Trial]:
        script.prepare_machine(settings := script.parse_args(flags))
        return contextlib.closing(Trial(script, settings))

    def agree() -> None:
        with trial() as each:
            row.errors = compare(each, updates + 1 if is_ppo(script) else (4 if name == "vai" else 2) * updates)
        for part, error, most in zip(Errors._fields, row.errors, TOLERANCES[each.learner.dtype], strict=True):
            if error > most:
                row.failures.append(f"the {part} are off by more than {most}")

    def resume() -> None:
        stride = 16 * args.batch_size if is_ppo(script) else 2
        tests = ["--eval-every", str((updates - 1) * stride)]  # with compilation, one comes between two replays
        train_and_resume(script, flags + tests, updates * stride, (updates + 1) * stride)
        row.resumed = True

    def measure() -> None:
        with trial() as each:
            row.rate = steps_per_second(each, updates * (8 if name == "ucb_drac" and args.compile else 1))

    with contextlib.nullcontext() if simulator else without_simulator(script):
        for stage in agree, resume, measure:
            try:
                stage()
            except (Exception, SystemExit) as error:
                if not isinstance(error, SystemExit | script.RunError):
                    traceback.print_exc()
                cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
                row.failures += [cause] * (cause not in row.failures)
    return row


def check_apart(name: str, args: Args, simulator: bool) -> Row:
    """In a process of its own, because an error on CUDA spoils its whole process."""
    threads = max(1, torch.get_num_threads() // args.workers)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,)) as pool:
        try:
            return pool.submit(check_one, name, args, simulator).result()
        except Exception as error:
            return Row(name, failures=[f"its process died ({type(error).__name__})"])


def open_simulator(script: ModuleType) -> tuple[bool, str]:
    """Whether the script's simulator can be used, and a line about it, which starts with FAILED if it is broken."""
    title, packages = ("Procgen", ("procgen", "envpool")) if is_ppo(script) else ("DeepMind Control", ("dm_control",))
    if not any(map(importlib.util.find_spec, packages)):
        return False, f"{title} is not installed, so drifting discs take its place."
    try:
        if is_ppo(script):
            script.make_envs(script.make_args(), "train", 1, 0).close()
            return True, f"{title} runs."
        with script.make_env(script.make_args(), "clean") as env:
            env.reset(seed=0)
            return True, f"{title} renders with {script.renderer()}."
    except script.RunError as error:
        return False, f"FAILED: {error} Drifting discs take its place."


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    if args.workers < 0 or args.batch_size not in (0, 2, 4, 8, 16, 32, 64, 128):
        sys.exit("error: --batch-size must be a power of two from 2 to 128, and --workers not negative.")
    with exit_on_error():
        require_known(args.only, list(algorithms(args)))
        machine = ppo_procgen_sar.make_args(cuda=args.cuda, amp=args.amp, compile=args.compile)
        ppo_procgen_sar.prepare_machine(machine)
    device, dtype = ppo_procgen_sar.device_and_dtype(machine)
    args.cuda = device.type == "cuda"
    args.batch_size = args.batch_size or (128 if args.cuda else 8)
    room = min(ppo_procgen_sar.memory_of(each) for each in (device, torch.device("cpu"))) // 6_000_000_000
    args.workers = args.workers or (max(1, min(8, torch.get_num_threads() // 2, room)) if args.compile else 1)
    names = list(dict.fromkeys(args.only or algorithms(args)))
    families = {is_ppo(algorithms(args)[name][0]) for name in names}
    simulators = {ppo: open_simulator(ppo_procgen_sar if ppo else sac_dmc_sar) for ppo in families}

    where = torch.cuda.get_device_name() if args.cuda else f"{torch.get_num_threads()} threads of the CPU"
    print(f"torch {torch.__version__} on {where}, in {dtype}, {'compiled' if args.compile else 'eager'}.")
    print(*(line for _, line in simulators.values()))
    print("Relative errors may reach {} (losses), {} (gradients) and {} (steps).".format(*TOLERANCES[dtype]))
    batches = f"{args.batch_size} (SAC) and {16 * args.batch_size} (PPO)"
    print(f"Rates are of whole training, with batches of {batches}, {args.workers} at a time.\n")
    print(COLUMNS.format("", *Errors._fields, "resumes", "steps/s", ""), flush=True)
    failed = sum(line.startswith("FAILED") for _, line in simulators.values())
    with ThreadPoolExecutor(args.workers) as pool:
        apply, check = (pool.map, check_apart) if args.cuda or args.workers > 1 else (map, check_one)
        for row in apply(lambda name: check(name, args, simulators[is_ppo(algorithms(args)[name][0])][0]), names):
            print(row, flush=True)
            failed += bool(row.failures)
    if failed:
        sys.exit(f"\n{failed} failed. --no-compile, --no-amp and --only NAME narrow the cause down.")
    print(f"\nAll {len(names)} passed.")


if __name__ == "__main__":
    main()
