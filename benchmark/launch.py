"""Runs the commands of a grid, on this machine or as a Slurm job array.

    benchmark/sar_table1.sh --dry-run | grep -e --run-dir | python -m benchmark.launch --workers 4

It reads one command a line: a training script, a copy of one, or benchmark.evaluate. Those with the
same --run-dir form one job and run in order. What is finished is skipped, and what is not is resumed.
"""

import dataclasses
import functools
import json
import os
import queue
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import submitit
import torch
import tyro

from . import egl, evaluate, needs, scripts
from .common import RunError, exit_on_error, run_errors
from .formats import format_1_defaults, former_defaults
from .runs import INCIDENTAL

SOME_FAILED = 3  # the exit status when the launcher did its work but a run did not


@dataclass
class Args:
    """Run the commands on standard input, skipping finished runs and resuming the others."""

    workers: int | None = None
    """jobs at once; by default one per GPU, one without a GPU, and 256 on Slurm"""
    slurm: bool = False
    """submit a job array and wait for it"""
    slurm_partition: str | None = None
    """the partition; by default the cluster's own"""
    slurm_minutes: int = 1440
    """the time limit, at which a job saves its run and is queued again"""
    slurm_gpus: int = 1
    """GPUs for each job"""
    slurm_cpus: int = 8
    """CPU cores for each job"""
    slurm_mem_gb: int = 32
    """memory for each job"""
    slurm_options: tuple[str, ...] = ()
    """more sbatch options, like account=lab qos=low"""
    keep_replay: bool = False
    """keep each finished run's replay/, which a longer run needs to go on"""


@dataclass
class Job:
    """The commands of one run folder, each with the settings that it parses to."""

    run_dir: Path
    commands: list[tuple[list[str], Any]] = field(default_factory=list)
    process: subprocess.Popen[bytes] | None = None
    stopped: bool = False
    status: int = 0  # of the last command that ran
    keep_replay: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """For Slurm, whose nodes cannot import the Args of a copy by its name."""
        commands = [(c, s if c[0] == "-m" else SimpleNamespace(**vars(s))) for c, s in self.commands]
        return vars(self) | {"commands": commands}

    @property
    def log(self) -> Path:
        return self.run_dir.with_name(f"{self.run_dir.name}.log")

    def remaining(self) -> Iterator[list[str]]:
        """The commands that still have work to do, each judged by the run folder when its turn comes."""
        for command, settings in self.commands:
            results = evaluate.read_results(self.run_dir)
            if isinstance(settings, evaluate.Args):
                if not results or any(evaluate.plan(settings, results)) or evaluate.lacking_idle(settings, results):
                    yield command
                continue
            started = (self.run_dir / "checkpoint.pt").exists()
            if stored := results or (started and evaluate.open_checkpoint(self.run_dir)):
                check_same(stored, scripts.family_of(Path(command[0])), vars(settings), command)
            if not results or results["global_step"] < settings.total_timesteps:
                yield command + ["--resume"] * started

    def __call__(self, environment: dict[str, str]) -> None:
        """Runs what remains, up to the first failure, with all output in `log`."""
        self.run_dir.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            for command in self.remaining():
                print("$ python", shlex.join(command), file=log, flush=True)
                here = ["-m", evaluate.__name__, *command[2:]] if command[0] == "-m" else command  # or installed
                self.process = subprocess.Popen(
                    [sys.executable, *here], stdout=log, stderr=log, env=os.environ | environment
                )
                if self.stopped:  # `stop` came before there was a process
                    self.process.terminate()
                self.status = self.process.wait()
                if self.status < 0:
                    print(f"\nkilled by signal {-self.status}", file=log)
                if self.status:
                    return
                if command[0] != "-m" and not self.keep_replay and (self.run_dir / "replay").exists():
                    shutil.rmtree(self.run_dir / "replay")

    def stop(self) -> None:
        """Asks the running script to save a checkpoint and leave."""
        self.stopped = True
        if self.process:
            self.process.terminate()

    def failure(self) -> str | None:
        """Why the job is not done, if it is not."""
        try:
            if not self.status and not any(self.remaining()):
                return None
            lines = self.log.read_text(errors="replace").strip().splitlines() if self.log.exists() else []
            status = f"exit status {self.status}; " * (self.status > 0)
            return f"{lines[-1].strip()} ({status}see {self.log})" if lines else "it never started"
        except run_errors() as error:
            return str(error)


@dataclass
class SlurmJob:
    """A job under submitit, which calls `checkpoint` shortly before the time limit and then requeues it."""

    job: Job

    def __call__(self) -> None:
        # Slurm warns every process of the job. A script inherits this mask, and is stopped by `checkpoint`.
        mask = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGUSR2])
        with ThreadPoolExecutor(1, initializer=mask) as pool:
            pool.submit(self.job, thread_limits(int(os.environ["SLURM_CPUS_PER_TASK"]))).result()
        if failure := self.job.failure():
            sys.exit(failure)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        self.job.stop()
        if self.job.process:
            self.job.process.wait()
        return submitit.helpers.DelayedSubmission(
            SlurmJob(dataclasses.replace(self.job, process=None, stopped=False, status=0))
        )


def say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # one write, so that the lines of two workers do not mix


def check_same(stored: dict[str, Any], script: str, wanted: dict[str, Any], command: Sequence[str] = ()) -> None:
    """A folder's run may be extended, but never taken for a run with other settings.

    One that began in an earlier release goes on with the defaults of its time, unless the command names others.
    """
    had = format_1_defaults(stored["script"], stored["args"]) | stored["args"] | {"script": stored["script"]}
    had["total_timesteps"] = max(had["total_timesteps"], wanted["total_timesteps"])
    former = former_defaults(stored["script"], stored["args"])
    typed = {word.partition("=")[0].lstrip("-").replace("-", "_") for word in command}
    for name, value in ({"script": script} | wanted).items():
        found = had.get(name, value)
        outdated = name in former and name not in typed and found == former[name]
        if name not in INCIDENTAL and not outdated and json.dumps(found) != json.dumps(value) and found != value:
            raise RunError(f"the run there has {name} {found}, not {value}. Choose another --runs-dir.")


def words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise RunError(error) from error


def read_jobs(lines: Iterable[str]) -> list[Job]:
    """Parses every command with its own program, so that a wrong flag stops the grid before it starts."""
    jobs: dict[Path, Job] = {}
    for line in filter(str.strip, lines):
        try:
            command = words(line)[1:]
            if command[:2] == ["-m", "benchmark.evaluate"]:
                settings: Any = tyro.cli(evaluate.Args, args=command[2:], prog="benchmark.evaluate")
                if settings.force:
                    raise RunError("a job with --force would never be done. Run that command by itself.")
            elif command and scripts.family_of(Path(command[0])) and "--run-dir" in line:
                settings = scripts.load_script(Path(command[0])).parse_args(command[1:])
            else:
                expected = "`python SCRIPT.py` for one of the scripts or a copy, or `python -m benchmark.evaluate`"
                raise RunError(f"expected {expected}, with --run-dir.")
        except run_errors() as error:
            raise RunError(f"{error}\nin: {line.strip()}") from error
        run_dir = Path(settings.run_dir).absolute()
        job = jobs.setdefault(run_dir, Job(run_dir))
        if (command, settings) not in job.commands:
            job.commands.append((command, settings))
    return list(jobs.values())


def thread_limits(threads: int) -> dict[str, str]:
    """For PyTorch and Mesa's software renderer, unless the user has set them."""
    return {name: os.environ.get(name, str(threads)) for name in ("OMP_NUM_THREADS", "LP_NUM_THREADS")}


def worker_environments(
    workers: int | None, gpus: Sequence[str], cores: int, renderers: dict[str, str] | None = None
) -> list[dict[str, str]]:
    """Deals the GPUs out in turn and shares the cores. More than 8 threads do not help a run on a GPU.

    EGL ignores CUDA_VISIBLE_DEVICES. `renderers` has its number for each GPU that it offers, by default the same.
    """
    workers = workers or len(gpus) or 1
    limits = thread_limits(max(1, min(cores // workers, 8 if gpus else cores)))
    renderers = {gpu: gpu for gpu in gpus if gpu.isdigit()} if renderers is None else renderers
    shares = [limits | ({"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}) for i in range(workers)]
    for share in shares:
        if renderer := renderers.get(share.get("CUDA_VISIBLE_DEVICES", "")):
            share["MUJOCO_EGL_DEVICE_ID"] = os.environ.get("MUJOCO_EGL_DEVICE_ID", renderer)
    return shares


def run_locally(jobs: Sequence[Job], args: Args) -> None:
    count = torch.cuda.device_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    free = queue.SimpleQueue[dict[str, str]]()
    renderers = {gpus[cuda]: str(index) for cuda, index in (egl.devices() if gpus else {}).items() if cuda < len(gpus)}
    for environment in worker_environments(min(args.workers or count, len(jobs)), gpus, cores, renderers):
        free.put(environment)

    def work(job: Job) -> Job:
        environment = free.get()
        try:
            say(f"started {job.run_dir.name}; its output goes to {job.log}")
            job(environment)
        finally:
            free.put(environment)
        return job

    with ThreadPoolExecutor(free.qsize()) as pool:
        futures = {pool.submit(work, job): job for job in jobs}
        try:
            for number, future in enumerate(as_completed(futures), 1):
                problem = future.exception() or futures[future].failure()
                outcome = f"failed: {problem}" if problem else "finished"
                say(f"[{number}/{len(jobs)}] {futures[future].run_dir.name} {outcome}")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for job in jobs:
                job.stop()


def run_on_slurm(jobs: Sequence[Job], args: Args) -> None:
    if not shutil.which("sbatch"):
        raise RunError("--slurm needs sbatch, which is not on the PATH. Run this on the cluster's login node.")
    executor = submitit.SlurmExecutor(jobs[0].run_dir.parent / "slurm", max_num_timeout=1000)
    options = (option.partition("=") for option in args.slurm_options)
    executor.update_parameters(
        job_name="sar-ear",
        partition=args.slurm_partition,
        time=args.slurm_minutes,
        gpus_per_node=args.slurm_gpus or None,
        cpus_per_task=args.slurm_cpus,
        srun_args=[f"--cpus-per-task={args.slurm_cpus}"],  # from Slurm 22.05 on, srun may not inherit it
        mem=f"{args.slurm_mem_gb}G",
        array_parallelism=args.workers or 256,
        additional_parameters={"requeue": True} | {name: value or True for name, _, value in options},
    )
    try:
        array = executor.submit_array([SlurmJob(job) for job in jobs])[0].job_id.split("_")[0]
    except submitit.core.utils.FailedJobError as error:
        raise RunError("sbatch refused the jobs, for the reason above. Check the --slurm-* options.") from error
    say(f"Slurm job {array}. Ctrl-C cancels it; closing the terminal does not.")
    try:
        # squeue, because submitit's own wait needs Slurm's accounting to notice a job that was killed.
        while True:
            listed = subprocess.run(["squeue", "--noheader", "--jobs", array], capture_output=True, text=True)
            if not listed.stdout and (listed.returncode == 0 or "Invalid job id" in listed.stderr):
                return
            time.sleep(15)
    except KeyboardInterrupt:
        subprocess.run(["scancel", array])
        raise


def launch(lines: Iterable[str], args: Args) -> dict[Path, str]:
    """Runs whatever remains of the commands. Returns the reason for each run that is still not done."""
    # Parsing a task's name imports MuJoCo, and a cluster's login node may have no OpenGL.
    with mock.patch.dict(os.environ, {"MUJOCO_GL": "off"} if args.slurm else {}):
        jobs, todo, failures = read_jobs(lines), [], {}
    if not jobs:
        raise RunError("there is no command on standard input. Run a grid, like benchmark/sar_table1.sh.")
    for job in jobs:
        try:
            job.keep_replay = args.keep_replay
            if any(job.remaining()):
                todo.append(job)
        except run_errors() as error:
            failures[job.run_dir] = str(error)
    done = len(jobs) - len(todo) - len(failures)
    say(f"{len(jobs)} runs: {done} done, {len(todo)} to run, {len(failures)} unusable")
    if lacking := sorted({name for job in todo for _, settings in job.commands for name in needs.lacking(settings)}):
        say(f"Stand-ins will take the place of data that --data-dir lacks: {', '.join(lacking)}.")
        say("To fetch it: python -m benchmark.download " + " ".join(name.lower() for name in lacking))
    if todo:
        (run_on_slurm if args.slurm else run_locally)(todo, args)
    return failures | {job.run_dir: failure for job in todo if (failure := job.failure())}


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with exit_on_error():
        if min(args.slurm_minutes - 2, args.slurm_cpus, args.slurm_mem_gb, args.slurm_gpus + 1) < 1:
            raise RunError("a Slurm job needs at least 3 minutes, 1 core, 1 GB and 0 GPUs.")
        if args.workers is not None and args.workers < 1:
            raise RunError("--workers must be at least 1.")
        if not args.slurm and args != Args(workers=args.workers, keep_replay=args.keep_replay):
            raise RunError("the --slurm-* options need --slurm.")
        try:
            failures = launch(sys.stdin, args)
        except KeyboardInterrupt:
            print("Stopped. The same command goes on from the checkpoints.", file=sys.stderr)
            raise
    for run_dir, failure in failures.items():
        print(f"failed: {run_dir}: {failure}", file=sys.stderr)
    sys.exit(SOME_FAILED if failures else 0)


if __name__ == "__main__":
    main()
