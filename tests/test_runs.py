"""What all five scripts promise about a run: errors, seeds, checkpoints and stored formats."""

import json
import random
import resource
import signal
import time

import numpy as np
import pytest
import torch
from helpers import (
    SCRIPTS,
    TINY_CONTROL,
    TINY_SAC,
    each_family,
    every_script,
    same,
    start,
    toy_flags,
    train,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

PPO_SAR, PPO_BASELINES, SAC_SAR, SAC_EAR, SAC_BASELINES = SCRIPTS


@pytest.mark.parametrize(
    "script, flags, message",
    [
        (PPO_SAR, "--env-id starpilto", "Did you mean starpilot"),
        (PPO_SAR, "--adv-coef -1", "--adv-coef must be finite and not negative"),
        (PPO_SAR, "--learning-rate nan", "--learning-rate must be finite"),
        (PPO_SAR, "--num-minibatches 7", "does not divide"),
        (PPO_SAR, "--gamma 2", "at most 1"),
        (PPO_SAR, "--env-id CartPole-v1", "not uint8 images.*--from-pixels"),
        (PPO_SAR, "--env-id toys:Dict-v0", "'camera'.* with --obs-key"),
        (PPO_SAR, "--env-id toys:Dict-v0 --obs-key camra", "'camera'.* with --obs-key"),
        (PPO_SAR, "--env-id toys:Side-v0 --obs-key camera", "Drop --obs-key"),
        (PPO_SAR, "--env-id toys:Side-v0 --env-kwargs g=9.8", "must be a JSON object"),
        (PPO_SAR, '--env-id toys:Side-v0 --env-kwargs {"g":1}', "unexpected keyword argument 'g'"),
        (PPO_SAR, "--from-pixels", "need a Gymnasium id"),
        (PPO_SAR, "--env-id toys:ManyChoices-v0", "one Discrete choice.*TransformAction"),
        (PPO_SAR, "--num-envs 1 --num-steps 1 --num-minibatches 1", "a minibatch of one sample"),
        (PPO_BASELINES, "--algo darl --num-levels 0", "--num-levels above 0"),
        (SAC_SAR, "--eval-suites sac_dmc_baselines:DMC-v0 --env-id finger-spin --env-kwargs [1]", "JSON object"),
        (PPO_SAR, "--env-id toys:BoxSide-v0", "discrete"),
        (PPO_SAR, "--env-id toys:Side-v0 --eval-suites toys:Gray-v0", "same frame shape"),
        (PPO_SAR, "--eval-suites tset", "unknown suite"),
        (PPO_SAR, "--num-steps 80000000", "GB"),
        (PPO_SAR, "--resume", "no checkpoint"),
        (PPO_BASELINES, "--algo ppo --drac-coef 0.1", "does not apply to --algo ppo"),
        (PPO_BASELINES, "--algo ucb_drac --augmentation=flip", "only to rad, drac"),
        (PPO_BASELINES, "--algo darl --env-id toys:Side-v0", "levels"),
        (SAC_SAR, "--env-id walker-wlak", "Did you mean walker-walk"),
        (SAC_SAR, "--env-id nowhere:Task-v0", "cannot make"),
        (SAC_SAR, "--env-id toys:Side-v0", "bounded Box"),
        (SAC_SAR, "--eval-suites distracting:2", "from 0 to 1"),
        (SAC_SAR, "--eval-suites color_hard", "unknown suite"),
        (SAC_SAR, "--env-id toys:BoxSide-v0 --eval-suites hard", "needs a DeepMind Control task"),
        (SAC_SAR, "--buffer-size 1000000000 --total-timesteps 1000000000 --eval-suites clean", "lower --buffer-size"),
        (SAC_EAR, "--image-size 32", "at least 43"),
        (SAC_EAR, "--no-factorize", "leaves no ESF"),
        (SAC_EAR, "--data-dir nowhere", "must be a folder"),
        (SAC_BASELINES, "--algo svea --num-target-augs 2", "only to drq"),
        (SAC_BASELINES, "--algo dr --env-id toys:BoxSide-v0", "recolours"),
    ],
    ids=lambda value: getattr(value, "SCRIPT", value),
)
def test_bad_input_is_refused_before_anything_is_written(script, flags, message, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        train(script, flags, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@every_script
def test_a_seed_fixes_the_run_and_evaluation_never_changes_it(script, tmp_path):
    flags = toy_flags(script) + "--total-timesteps 64 "
    for name, extra in {"a": "", "b": "--eval-every 32", "c": "--seed 2"}.items():
        train(script, flags + extra, tmp_path / name)
    a, b, c = (weights(script, tmp_path / name) for name in "abc")
    assert same(a, b) and not same(a, c)
    assert [json.loads(line)["step"] for line in (tmp_path / "b/evaluations.jsonl").open()] == [32, 64]
    tags = EventAccumulator(str(tmp_path / "b")).Reload().Tags()["scalars"]
    assert {"charts/episodic_return", "charts/SPS"} < set(tags) and {"losses", "eval"} < {t.split("/")[0] for t in tags}


@every_script
@pytest.mark.parametrize("name", ["Gray", "Planes", "Stacked", "Dict"])
def test_other_image_layouts(script, name, tmp_path):
    algo = {PPO_BASELINES: "--algo ucb_drac", SAC_BASELINES: "--algo svea"}.get(script, "")
    algo += {"Dict": " --obs-key camera", "Stacked": " --image-size 13"}.get(name, "")
    results = train(script, toy_flags(script, name) + f"--total-timesteps 12 --capture-video {algo}", tmp_path)
    assert [len(successes) for successes in results["successes"].values()] == [1]


@pytest.mark.parametrize("script", [SAC_SAR, SAC_EAR], ids=lambda script: script.SCRIPT)
def test_sac_learns_a_pixel_task(script, tmp_path):
    flags = "--env-id toys:BoxSide-v0 --augmentation none --frame-stack 1 --batch-size 32 --learning-starts 100 "
    flags += "--overlap " * (script is SAC_SAR)
    results = train(script, TINY_SAC + flags + "--gamma 0.5 --total-timesteps 600 --eval-episodes 10", tmp_path)
    assert np.mean(results["eval"]["toys:BoxSide-v0"]) > 7.5  # chance is 4


@pytest.mark.parametrize("script", [SAC_SAR, SAC_EAR], ids=lambda script: script.SCRIPT)
def test_sac_resumes_exactly_between_episodes(script, tmp_path):
    flags = toy_flags(script) + "--buffer-size 20 --total-timesteps "
    train(script, flags + "48", tmp_path / "whole")
    train(script, flags + "32", tmp_path / "parts")
    train(script, "--resume --total-timesteps 48", tmp_path / "parts")
    assert same(weights(script, tmp_path / "whole"), weights(script, tmp_path / "parts"))


@each_family
def test_an_existing_run_is_safe(script, tmp_path):
    train(script, toy_flags(script) + "--total-timesteps 32", tmp_path)
    path = tmp_path / "checkpoint.pt"
    content = path.read_bytes()
    for flags, message in {
        toy_flags(script): "is taken",
        "--resume --gamma 0.5": "keeps the run's settings",
        "--resume --total-timesteps 8": "only extend",
    }.items():
        with pytest.raises(SystemExit, match=message):
            train(script, flags, tmp_path)
    with pytest.raises(SystemExit, match=f"belongs to {script.SCRIPT}"):
        train(SAC_SAR, "--resume", tmp_path)
    assert path.read_bytes() == content
    middle = len(content) // 2
    for damaged in b"", content[:middle], content[:middle] + bytes(2000) + content[middle + 2000 :]:
        path.write_bytes(damaged)
        with pytest.raises(SystemExit, match="is damaged"):
            train(script, "--resume", tmp_path)


@each_family
def test_a_non_finite_loss_keeps_the_last_good_checkpoint(script, tmp_path):
    with pytest.raises(SystemExit, match="not finite.*Start a new run, with a lower --learning-rate"):
        train(script, toy_flags(script) + "--checkpoint-seconds 0 --learning-rate 1e18", tmp_path)
    assert all(value.isfinite().all() for value in weights(script, tmp_path).values())


@each_family
def test_a_failed_write_keeps_the_last_checkpoint(script, tmp_path):
    train(script, toy_flags(script) + "--total-timesteps 32", tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "checkpoint.pt").stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match="error: .*too large: .*checkpoint.pt"):
            train(script, "--resume --total-timesteps 64", tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert script.read_checkpoint(tmp_path)["global_step"] == 32 and not list(tmp_path.rglob("*.partial"))
    assert train(script, "--resume --total-timesteps 64", tmp_path)["global_step"] == 64


@each_family
def test_a_run_survives_signals_at_random_moments(script, tmp_path):
    """It writes checkpoints without pause, so most signals arrive during one."""
    flags, step = toy_flags(script) + "--checkpoint-seconds 0", 0
    for number, status in (signal.SIGKILL, -9), (signal.SIGTERM, 143):
        process = start(script.__file__, flags, tmp_path)
        while not (tmp_path / "checkpoint.pt").exists() or script.read_checkpoint(tmp_path)["global_step"] < step + 12:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.1)
        with pytest.raises(SystemExit, match="another process"):
            train(script, "--resume", tmp_path)
        time.sleep(random.random() / 5)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[0] and process.returncode == status
        flags, step = "--resume", script.read_checkpoint(tmp_path)["global_step"]
    assert train(script, f"--resume --total-timesteps {step + 32}", tmp_path)["global_step"] == step + 32


def test_tracking_reaches_weights_and_biases(tmp_path):
    flags = toy_flags(PPO_SAR) + "--total-timesteps 32 --track"
    offline = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    process = start(PPO_SAR.__file__, flags, tmp_path / "run", **offline)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert b"losses/divergence" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert start(PPO_SAR.__file__, "--resume --total-timesteps 64", tmp_path / "run", **offline).wait() == 0
    assert {path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")} == {
        f"run-{PPO_SAR.read_checkpoint(tmp_path / 'run')['id']}.wandb"
    }


def test_with_overlap_a_seed_still_fixes_the_run(tmp_path):
    flags = TINY_CONTROL + "--total-timesteps 24 "
    for name, extra in {"a": "--overlap", "b": "--overlap --eval-every 10", "c": ""}.items():
        train(SAC_SAR, flags + extra, tmp_path / name)
    a, b, c = (torch.load(tmp_path / name / "replay/0.pt") for name in "abc")
    assert all(map(torch.equal, a, b)) and same(weights(SAC_SAR, tmp_path / "a"), weights(SAC_SAR, tmp_path / "b"))
    assert all(torch.equal(x[:10], y[:10]) for x, y in zip(a, c, strict=True))  # the random steps, frames included


@pytest.mark.parametrize(
    "script, own",
    [
        (SCRIPTS[3], "--student-learning-rate 1e-3 --residual-block --consistency-coef 0.1"),
        (SCRIPTS[4], "--algo sada"),
    ],
    ids=["ear", "sada"],
)
def test_a_run_with_chosen_strong_augmentations_resumes_as_if_never_stopped(script, own, tmp_path):
    flags = TINY_CONTROL + f"{own} --strong-augs overlay rotate "
    whole = train(script, flags + "--total-timesteps 16", tmp_path / "whole")
    train(script, flags + "--total-timesteps 12", tmp_path / "parts")
    train(script, "--resume --total-timesteps 16", tmp_path / "parts")
    assert whole["args"]["strong_augs"] == ["overlay", "rotate"] and whole["data"]["training"]["stand_in"]
    assert same(weights(script, tmp_path / "whole"), weights(script, tmp_path / "parts"))
