import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, SCRIPTS

import ppo_procgen_sar
import sac_dmc_ear
from benchmark import check, traffic, trial

SMALL = "--image-size 24 --num-convs 2 --num-filters 8 --hidden-dim 32"


@pytest.fixture
def small(monkeypatch):
    flags_for = check.flags_for

    def small_flags(name, *rest):
        sizes = "--image-size 16" if trial.is_ppo(trial.ALGORITHMS[name][0]) else SMALL + " --fast-render"
        return flags_for(name, *rest) + sizes.split()

    monkeypatch.setattr(check, "flags_for", small_flags)


def table(capsys):
    return {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}


def test_it_covers_all_algorithms():
    settings = {(script.SCRIPT, str(script.parse_args(flags))) for script, flags in trial.ALGORITHMS.values()}
    assert len(trial.ALGORITHMS) == len(settings) == 4 + len(SCRIPTS[1].ALGORITHMS) + len(SCRIPTS[4].ALGORITHMS)


@pytest.mark.parametrize("name", trial.ALGORITHMS)
def test_each_algorithm_agrees_with_the_reference(name, small):
    script, args = trial.ALGORITHMS[name][0], check.Args(cuda=False, amp=False, compile=False, batch_size=8)
    with trial.without_simulator(script):
        errors = check.compare(
            trial.Trial(script, script.parse_args(check.flags_for(name, args, 1))), 4 if name == "vai" else 2
        )
    assert all(0 <= error < most for error, most in zip(errors, check.TOLERANCES[torch.float32], strict=True))
    assert errors.gradients > 0  # the reference is not the same computation


def test_a_wrong_gradient_fails_and_the_others_are_still_checked(small, monkeypatch, capsys):
    backward = ppo_procgen_sar.Moments.backward
    monkeypatch.setattr(ppo_procgen_sar.Moments, "backward", lambda ctx, mean, var: backward(ctx, mean, -var))
    monkeypatch.setattr(sac_dmc_ear.Replay, "load_state_dict", lambda *_: None)
    with pytest.raises(SystemExit, match="2 failed"):
        check.main(["--no-cuda", "--no-compile", "--no-amp", "--only", "sar_ppo", "ear", "sac"])
    rows = table(capsys)
    assert rows["sar_ppo"].endswith("FAILED: the gradients are off by more than 0.02")
    assert "the restored state is not the saved one" in rows["ear"] and rows["sac"].endswith(" ok")


def test_it_checks_a_copy_and_not_our_script(tmp_path, capsys):
    source = (ROOT / "ppo_procgen_sar.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace("affine(z, 2 * d_var,", "affine(z, -2 * d_var,"))
    flags = ["--no-cuda", "--no-compile", "--no-amp", "--batch-size", "2", "--flags=--image-size 16"]
    with pytest.raises(SystemExit, match="1 failed"):
        check.main([*flags, "--script", str(tmp_path / "mine.py")])
    assert "the gradients are off" in table(capsys)["sar_ppo"]
    with pytest.raises(SystemExit, match="is not a copy"):
        check.main(["--script", str(ROOT / "README.md")])


def test_it_runs_without_the_simulators():
    hide = "import sys; sys.modules.update(dict.fromkeys(['envpool', 'procgen', 'dm_control', 'mujoco', 'av']))"
    code = f"{hide}; from benchmark import check; check.main('--only darl sac --batch-size 2 --no-compile'.split())"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("is not installed") == 2, done.stdout + done.stderr


def test_a_process_that_dies_is_one_failed_row(monkeypatch):
    monkeypatch.setattr(check, "check_one", os.execv)
    monkeypatch.setattr(check.torch, "set_num_threads", os._exit)
    assert "its process died" in str(check.check_apart("sac", check.Args(workers=1), False))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("flags", ["", "--no-compile --no-amp"], ids=["default", "plain"])
def test_every_algorithm_on_cuda(flags, capsys):
    check.main(flags.split())
    assert f"All {len(trial.ALGORITHMS)} passed" in capsys.readouterr().out


def test_a_step_of_sac_is_one_graph_and_moves_its_frames_once():
    counts = traffic.traffic("svea", *SMALL.split(), "--batch-size", "4")
    assert counts["graphs"] == 1 and 1 <= counts["waits"] <= 4
    assert counts["kB up"] == pytest.approx((9 + 3) * 24**2 / 1e3, abs=0.3) and counts["kB down"] == 6 * 4 / 1e3


def test_a_step_of_ppo_waits_for_its_frames_and_its_actions_only():
    counts = traffic.traffic("sar_ppo", "--num-envs", "2", "--num-steps", "16", "--num-minibatches", "1")
    assert counts["graphs"] == (16 + 1 + 3) / 16 and counts["waits"] == 2 + 2 / 16
    assert counts["kB up"] == pytest.approx(2 * 64 * 64 * 3 / 1e3 * 17 / 16, rel=0.01)
