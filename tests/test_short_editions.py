"""The short editions were written from the papers, so each is an independent check of its script."""

import dataclasses
import importlib.util
import math

import pytest
import torch
from helpers import ROOT, batch_for, close, flat, small
from torch import nn

import ppo_procgen_sar
import sac_dmc_ear
import sac_dmc_sar
from benchmark.draws import Draws
from benchmark.short import load

EDITIONS = {"ppo_sar": (ppo_procgen_sar, 350), "sac_sar": (sac_dmc_sar, 420), "sac_ear": (sac_dmc_ear, 480)}


def paired(learner, edition, channels):
    """Each weight of the script, its twin, and what reorders it: the script flattens with the channels last."""
    layers = [module for module in edition.modules() if isinstance(module, nn.Sequential)]
    after_flatten = {b.weight for each in layers for a, b in zip(each, each[1:], strict=False) if type(a) is nn.Flatten}

    def reorder(weight):
        return weight.unflatten(1, (-1, channels)).transpose(1, 2).flatten(1)

    for ours, theirs in zip(learner.parameters(), edition.parameters(), strict=True):
        yield ours, theirs, reorder if theirs in after_flatten else torch.clone


def assert_same_gradients(script, short, learner, edition, inputs, short_inputs, channels, monkeypatch):
    draws, pairs = Draws([torch.device("cpu")]), list(paired(learner, edition, channels))
    for ours, theirs, reorder in pairs:
        theirs.data.copy_(reorder(ours))
    for module, model in (script, learner), (short, edition):
        monkeypatch.setattr(module, "torch", draws.torch)
        draws.fix_dropout(model)
    grads, _ = learner.gradients(learner.losses, *inputs)
    edition.update(*short_inputs)

    twins = {ours: (theirs, reorder) for ours, theirs, reorder in pairs}
    assert sum(map(len, grads.values())) == sum(theirs.grad is not None for theirs in edition.parameters())
    for player, parts in grads.items():
        own = [twins[parameter] for parameter in learner.players[player]]
        expected = [reorder(grad) for grad, (_, reorder) in zip(parts, own, strict=True)]
        size = flat(expected).norm()
        assert close(flat(theirs.grad for theirs, _ in own), flat(expected)), player
        for (theirs, _), grad in zip(own, expected, strict=True):  # a small layer must not hide behind a large one
            assert close(theirs.grad, grad, 0.01) or grad.norm() < 1e-5 * size, player


def test_sar_on_ppo_has_its_scripts_gradients(monkeypatch):
    script, short = ppo_procgen_sar, load("ppo_sar")
    torch.manual_seed(0)
    learner = script.make_learner(script.make_args(amp=False, cuda=False), (64, 64, 3), 15)
    for parameter in learner.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    batch = batch_for(script, learner)._replace(obs=(torch.rand(8, 64, 64, 3) * torch.rand(8, 1, 1, 3) * 255).byte())
    batch = batch._replace(log_prob=batch.log_prob - 1.1)
    edition = short.SAR(short.Args(cuda=False, max_grad_norm=math.inf))
    theirs = batch.obs.permute(0, 3, 1, 2), *batch[2:]
    assert_same_gradients(script, short, learner, edition, [batch], theirs, 32, monkeypatch)


@pytest.mark.parametrize("train_actor", [True, False])
@pytest.mark.parametrize("name, weights", [("sac_sar", {"adv_coef": 3.0}), ("sac_ear", {"sep_coef": 1.0})])
def test_sar_and_ear_on_sac_have_their_scripts_gradients(name, weights, train_actor, monkeypatch):
    script, short = EDITIONS[name][0], load(name)
    learner = small(script, **weights)
    args = short.Args(**{field.name: getattr(learner.args, field.name) for field in dataclasses.fields(short.Args)})
    edition = getattr(short, name[-3:].upper())(args, 2)
    edition.updates = 0 if train_actor else 1
    batch = batch_for(script, learner)._replace(terminated=torch.zeros(8))
    assert_same_gradients(script, short, learner, edition, [batch, train_actor], batch[:3], 8, monkeypatch)


@pytest.mark.parametrize("name", EDITIONS)
def test_an_edition_is_short_and_has_its_scripts_flags_and_defaults(name):
    (script, most), theirs = EDITIONS[name], vars(load(name).Args())
    assert len((ROOT / f"docs/short/{name}.py").read_text().splitlines()) <= most
    ours = vars(script.make_args(eval_episodes=theirs["eval_episodes"]))
    assert theirs == {flag: ours[flag] for flag in theirs}


@pytest.mark.parametrize("name", EDITIONS)
def test_an_edition_trains_and_tests(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if name == "ppo_sar" and not importlib.util.find_spec("envpool"):
        pytest.skip("it needs envpool")
    short, sizes = load(name), {"num_envs": 2, "num_steps": 8, "num_minibatches": 2}
    if name != "ppo_sar":
        sizes = {"image_size": 16, "num_convs": 2, "num_filters": 4, "hidden_dim": 16, "batch_size": 4}
        sizes |= {"env_id": "cartpole-swingup", "action_repeat": 200, "learning_starts": 4, "buffer_size": 8}
    short.main(short.Args(cuda=False, total_timesteps=22, eval_episodes=1, **sizes))
    assert "over 1 episodes" in capsys.readouterr().out and list(tmp_path.glob("runs/*/events*"))
