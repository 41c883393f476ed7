"""Frozen parts, encoders of other sizes, and a second try after a crash."""

import pytest
import torch
from helpers import SCRIPTS, batch_for, each_family, flat, is_ppo, small, toy_flags, train, update
from torch import nn

PPO_SAR, _, SAC_SAR, SAC_EAR, SAC_BASELINES = SCRIPTS


@pytest.mark.parametrize("script", [PPO_SAR, SAC_SAR, SAC_EAR, SAC_BASELINES], ids=lambda script: script.SCRIPT)
def test_a_frozen_part_keeps_its_weights_and_statistics_and_an_encoder_may_have_any_size(script, monkeypatch):
    owner = script.Agent if is_ppo(script) else script.Encoder
    build = owner.__init__

    def with_frozen_front(self, *args):
        build(self, *args)
        if is_ppo(script):
            self.early.insert(0, nn.BatchNorm2d(3).requires_grad_(False))
        else:
            self.early = nn.Sequential(nn.Conv2d(9, 5, 5, 3), nn.BatchNorm2d(5)).requires_grad_(False)
            self.late = nn.Conv2d(5, 6, 2)

    monkeypatch.setattr(owner, "__init__", with_frozen_front)
    learner = small(script, **{"num_minibatches": 1} if is_ppo(script) else {})
    parts = [learner.agent.early[0]] if is_ppo(script) else [learner.agent.encoder.early]
    statistics = nn.ModuleList(parts + ([] if is_ppo(script) else [learner.target_encoder.early]))
    fixed, before = flat([*parts[0].parameters(), *statistics.buffers()]), flat(learner.agent.parameters())
    batch = batch_for(script, learner)
    if is_ppo(script):
        learner.act(batch.obs)
    update(script, learner, batch)
    assert torch.equal(flat([*parts[0].parameters(), *statistics.buffers()]), fixed)
    assert not torch.equal(flat(learner.agent.parameters()), before)


def test_ears_momentum_encoder_is_not_taken_for_a_frozen_one():
    learner = small(SAC_EAR)
    update(SAC_EAR, learner, batch_for(SAC_EAR, learner))
    assert all(module.training for module in learner.target_encoder.modules())


@each_family
def test_the_same_command_runs_again_after_a_crash_in_the_first_update(script, tmp_path, monkeypatch):
    flags = toy_flags(script) + "--total-timesteps 12 --checkpoint-seconds 0"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.Learner, "descend", lambda *_: 1 / 0)
        train(script, flags, tmp_path)
    assert train(script, flags, tmp_path)["global_step"] >= 12
    (tmp_path / "results.json").unlink(), (tmp_path / "evaluations.jsonl").unlink()
    with pytest.raises(SystemExit, match="is taken"):
        train(script, flags, tmp_path)


def test_a_run_keeps_the_weights_of_each_test_and_a_recipe_goes_by_its_name(tmp_path):
    flags = "--recipe --strong-augs none --total-timesteps 12 --eval-every 10 --keep-weights"
    results = train(SAC_EAR, toy_flags(SAC_EAR) + flags, tmp_path)
    early, late = (SAC_EAR.checksum_of(SAC_EAR.load_agent(tmp_path / f"weights/{step}")) for step in (10, 12))
    assert early != late == results["weights"] and results["algo"] == "recipe"


def test_a_redirected_log_shows_progress_inside_the_first_rollout(tmp_path, capsys):
    train(PPO_SAR, toy_flags(PPO_SAR) + "--total-timesteps 32", tmp_path)
    assert any(" 0/32 " in line and line.endswith("collecting") for line in capsys.readouterr().out.splitlines())
