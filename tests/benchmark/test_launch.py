import ctypes
import json
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch

import ppo_procgen_sar
from benchmark import egl, launch

ROOT = Path(__file__).parents[2]
TINY = "--num-envs 2 --num-steps 8 --num-minibatches 1 --update-epochs 1 --eval-episodes 1 --no-cuda"
TINY += " --env-id toys:Side-v0 --no-compile"


@pytest.fixture(autouse=True)
def toys_for_the_jobs(monkeypatch):
    """A job on Procgen spends seconds on opening it. The smoke run in test_grids.py launches those."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))


def command(run_dir, steps=16, flags=""):
    script, run_dir = shlex.quote(str(ROOT / "ppo_procgen_sar.py")), shlex.quote(str(run_dir))
    return f"python {script} {TINY} --total-timesteps {steps} --run-dir {run_dir} {flags}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("launch") / "run"
    ppo_procgen_sar.main(shlex.split(command(run_dir))[2:])
    return run_dir


def test_finished_runs_are_skipped_others_resumed_and_failures_stop_nothing(finished, tmp_path, capsys):
    done, cut, other, damaged, taken = (tmp_path / name for name in ("done", "cut off", "other", "damaged", "taken"))
    for folder in (done, cut, other, damaged):
        shutil.copytree(finished, folder)
    (cut / "results.json").unlink()
    (damaged / "results.json").write_text("{")
    taken.mkdir()
    (taken / "notes.txt").write_text("mine")
    lines = [command(taken), command(damaged), command(other, flags="--gamma 0.5"), command(cut, 32), command(done)]

    failures = launch.launch(lines, launch.Args(workers=1))

    assert failures.keys() == {other, damaged, taken}
    assert "gamma 0.999, not 0.5" in failures[other]
    assert "damaged" in failures[damaged]
    assert "is taken" in failures[taken] and (taken / "notes.txt").read_text() == "mine"
    assert "5 runs: 1 done, 2 to run, 2 unusable" in capsys.readouterr().out
    assert not (tmp_path / "done.log").exists()
    assert "from step 16" in (tmp_path / "cut off.log").read_text()
    assert json.loads((cut / "results.json").read_text())["global_step"] == 32


def test_a_longer_grid_extends_a_run_and_a_shorter_one_does_not_claim_it(finished):
    (longer,), (shorter,) = (launch.read_jobs([command(finished, steps)]) for steps in (32, 8))
    assert [words[-1] for words in longer.remaining()] == ["--resume"]
    assert "total_timesteps 16, not 8" in shorter.failure()


def test_sigterm_saves_the_running_job_and_starts_no_other(tmp_path):
    lines = "\n".join(command(tmp_path / name, 10**9) for name in ("first", "second"))
    launcher = [sys.executable, "-m", "benchmark.launch", "--workers", "1"]
    with subprocess.Popen(launcher, stdin=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            process.stdin.write(lines)
            process.stdin.close()
            log = tmp_path / "first.log"
            while process.poll() is None and not (log.exists() and "Training on" in log.read_text(errors="replace")):
                time.sleep(0.1)
        finally:
            process.terminate()
    assert process.returncode == 130
    assert f"Stopped at step {ppo_procgen_sar.read_checkpoint(tmp_path / 'first')['global_step']}" in log.read_text()
    assert not (tmp_path / "second").exists()


def test_a_slurm_job_saves_its_run_at_the_warning_and_hands_on_a_job_that_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    (job,) = launch.read_jobs([command(tmp_path / "run", 10**9)])
    slurm_job, requeued = launch.SlurmJob(job), []

    def warn_once_it_trains(*_):
        if job.log.exists() and "Training on" in job.log.read_text(errors="replace"):
            signal.setitimer(signal.ITIMER_REAL, 0)
            os.kill(job.process.pid, signal.SIGUSR2)  # Slurm warns the script too
            requeued.append(slurm_job.checkpoint())

    previous = signal.signal(signal.SIGALRM, warn_once_it_trains)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        with pytest.raises(SystemExit, match="Stopped at step"):
            slurm_job()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert job.process.returncode == 128 + signal.SIGTERM
    requeued[0].dump(tmp_path / "job.pkl")
    successor = type(requeued[0]).load(tmp_path / "job.pkl").function.job
    assert not successor.stopped and next(successor.remaining())[-1] == "--resume"


def test_workers_share_the_gpus_and_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    shares = launch.worker_environments(4, ["2", "5"], cores=12)
    assert [(env["CUDA_VISIBLE_DEVICES"], env["OMP_NUM_THREADS"]) for env in shares] == [("2", "3"), ("5", "3")] * 2
    assert len(launch.worker_environments(None, ["0", "1", "2"], cores=2)) == 3
    (alone,) = launch.worker_environments(None, [], cores=12)
    assert alone["OMP_NUM_THREADS"] == "12" and "CUDA_VISIBLE_DEVICES" not in alone


def test_each_worker_renders_on_its_own_gpu(monkeypatch):
    """A stand-in for NVIDIA's library, whose EGL devices are CUDA's 1, CUDA's 0, and one of Mesa."""
    monkeypatch.delenv("MUJOCO_EGL_DEVICE_ID", raising=False)

    @ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int))
    def list_devices(room, handles, count):
        handles[0], handles[1], handles[2], count[0] = 101, 100, 7, 3
        return 1

    @ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))
    def attribute(handle, name, value):
        value[0] = handle - 100
        return handle >= 100 and name == 0x323A

    functions = {b"eglQueryDevicesEXT": list_devices, b"eglQueryDeviceAttribEXT": attribute}
    library = types.SimpleNamespace(eglGetProcAddress=lambda name: ctypes.cast(functions[name], ctypes.c_void_p).value)
    assert egl.devices(library) == {1: 0, 0: 1}
    assert torch.cuda.is_available() or egl.devices() == {}
    shares = launch.worker_environments(3, ["2", "5", "7"], 12, {"2": "1", "5": "0"})
    assert [share.get("MUJOCO_EGL_DEVICE_ID") for share in shares] == ["1", "0", None]


def test_a_run_that_writes_its_results_and_then_fails_has_failed(tmp_path):
    (tmp_path / "mine.py").write_text(Path(ppo_procgen_sar.__file__).read_text() + "    sys.exit(7)\n")
    line = command(tmp_path / "run").replace(str(ROOT / "ppo_procgen_sar.py"), str(tmp_path / "mine.py"))
    assert "exit status 7" in launch.launch([line], launch.Args(workers=1))[tmp_path / "run"]
    (job,) = launch.read_jobs([line])
    assert type(job.commands[0][1]).__module__.encode() not in pickle.dumps(job)  # a Slurm node could not import it


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("python ppo_procgen_sar.py --env-id starpilto --run-dir x", "Did you mean starpilot"),
        ("python ppo_procgen_sar.py", "with --run-dir"),
        ("python train.py --run-dir x", "expected `python SCRIPT.py`"),
        ("python ppo_procgen_sar.py --run-dir 'x", "No closing quotation"),
    ],
)
def test_one_bad_command_stops_the_grid_before_it_starts(line, message, tmp_path):
    with pytest.raises(launch.RunError, match=message):
        launch.launch([command(tmp_path / "run"), line], launch.Args())
    assert not list(tmp_path.iterdir())


def test_a_grid_says_which_data_it_lacks_and_can_keep_the_replay(tmp_path, monkeypatch, capsys):
    (tmp_path / "data/video_easy").mkdir(parents=True)
    flags = f"--algo soda --eval-suites video_easy color_hard hard --data-dir {tmp_path}/data --run-dir {tmp_path}/run"
    monkeypatch.setattr(launch, "run_locally", lambda jobs, _: started.extend(jobs))
    started = []
    launch.launch([f"python {ROOT}/sac_dmc_baselines.py {flags}"], launch.Args(keep_replay=True))
    assert "benchmark.download davis colors places\n" in capsys.readouterr().out

    (job,) = started
    monkeypatch.setattr(launch.Job, "remaining", lambda _: [["-c", "pass"]])
    (tmp_path / "run/replay").mkdir(parents=True)
    job({})
    assert (tmp_path / "run/replay").exists()
    launch.Job(job.run_dir, job.commands)({})
    assert not (tmp_path / "run/replay").exists()


def test_srun_is_told_the_jobs_cores(tmp_path, monkeypatch):
    (sbatch := tmp_path / "sbatch").write_text('#!/bin/sh\ncp "$1" "$0.seen"\nexit 1\n')
    sbatch.chmod(0o755)
    shutil.copy(sbatch, tmp_path / "srun")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(launch.RunError, match="sbatch refused"):
        launch.launch([command(tmp_path / "run")], launch.Args(slurm=True, slurm_cpus=6))
    (srun,) = (line for line in (tmp_path / "sbatch.seen").read_text().splitlines() if line.startswith("srun"))
    assert "--cpus-per-task=6" in srun
