"""Tiny settings, batches and comparisons that several test files use."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import ppo_procgen_baselines
import ppo_procgen_sar
import sac_dmc_baselines
import sac_dmc_ear
import sac_dmc_sar

ROOT = Path(__file__).parent.parent
SCRIPTS = [ppo_procgen_sar, ppo_procgen_baselines, sac_dmc_sar, sac_dmc_ear, sac_dmc_baselines]
every_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.SCRIPT)
each_family = pytest.mark.parametrize("script", [ppo_procgen_sar, sac_dmc_ear], ids=lambda script: script.SCRIPT)
TINY_PPO = "--no-cuda --num-envs 2 --num-steps 16 --num-minibatches 2 --update-epochs 1 --eval-episodes 1 "
TINY_SAC = "--image-size 16 --num-convs 2 --num-filters 8 --hidden-dim 32 --batch-size 8 --learning-starts 8 "
TINY_SAC += "--no-cuda --eval-episodes 1 "
TINY_CONTROL = TINY_SAC + "--env-id cartpole-swingup --episode-length 32 --fast-render --eval-suites clean "
TINY_VAI = "--vai-frames 8 --keypoint-updates 3 --mask-updates 3 --vai-batch-size 4 "


def is_ppo(script):
    return script.SCRIPT.startswith("ppo")


def toy_flags(script, name="Side"):
    return f"{TINY_PPO if is_ppo(script) else TINY_SAC} --env-id {toy_id(script, name)} "


def toy_id(script, name):
    return f"toys:{'' if is_ppo(script) else 'Box'}{name}-v0"


def train(script, flags, folder):
    """Runs a script's command line in this process, and returns its results."""
    script.main([*flags.split(), "--run-dir", str(folder)])
    return json.loads((folder / "results.json").read_text())


def start(path, flags, folder, **env):
    """Starts a script as a user would."""
    command = [sys.executable, path, *flags.split(), "--run-dir", folder]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | env
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def weights(script, folder):
    state = script.read_checkpoint(folder)["state"]["learner"]
    return {name: value for name, value in state.items() if torch.is_tensor(value)}


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def small(script, **settings):
    """A small float32 learner on the CPU, whose weights are far enough from their start to matter."""
    torch.manual_seed(0)
    settings = {"amp": False, "cuda": False, "compile": False} | settings
    if is_ppo(script):
        learner = script.make_learner(script.make_args(**settings), (16, 16, 3), 5)
    else:
        sizes = {"image_size": 21, "num_convs": 3, "num_filters": 8, "hidden_dim": 32, "feature_dim": 10}
        args = script.make_args(**sizes | {"batch_size": 8, "buffer_size": 100} | settings)
        learner = script.make_learner(args, (9, script.frame_size(args), script.frame_size(args)), 2)
        learner.load_data()
    with torch.no_grad():
        for parameter in learner.parameters():
            parameter += 0.03 * torch.randn(parameter.shape, device=parameter.device)
    return learner


def batch_for(script, learner, size=8):
    torch.manual_seed(1)
    if is_ppo(script):
        obs = (torch.rand(size, 16, 16, 3) * torch.rand(size, 1, 1, 3) * 255).byte()
        log_prob = -1.6 + 0.3 * torch.randn(size)
        return script.Batch(
            obs, torch.randint(200, (size,)), torch.randint(5, (size,)), log_prob, *torch.randn(3, size)
        )
    side = script.frame_size(learner.args)
    frames = (torch.rand(size, 4, 3, side, side) * torch.rand(size, 1, 3, 1, 1) * 255).byte()
    return script.Batch(frames, 2 * torch.rand(size, 2) - 1, torch.rand(size), (torch.arange(size) % 3 == 0).float())


class OneBatch:
    """A replay buffer that always gives the same batch."""

    def __init__(self, batch):
        self.batch = batch

    def sample(self, count):
        return self.batch


def filled_replay(script, args, episodes, folder="."):
    """Episodes of (length, terminated). Step k of the whole run has the reward k, and frames of that brightness."""
    side, k = script.frame_size(args), 0
    replay = script.Replay(dataclasses.replace(args, run_dir=str(folder)), ((9, side, side), 2), torch.device("cpu"))
    for length, terminated in episodes:
        obs = np.full((9, side, side), 200, np.uint8)
        for t in range(length):
            k += 1
            replay.add(obs, np.full(2, k / 100), k, np.full_like(obs, k), terminated and t == length - 1, t == 0)
    return replay


def update(script, learner, batch, seed=2):
    torch.manual_seed(seed)
    return learner.update(batch, 0) if is_ppo(script) else learner.update(OneBatch(batch))


def gradients(learner, *inputs, objective=None):
    """Each player's gradient as one vector, and the logged terms, on fixed random numbers."""
    torch.manual_seed(2)
    grads, logs = learner.gradients(objective or learner.losses, *inputs)
    return {name: flat(player) for name, player in grads.items()}, logs


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def gradient_of(loss, parameters):
    return flat(torch.autograd.grad(loss, list(parameters), retain_graph=True, materialize_grads=True))


def close(actual, expected, tolerance=1e-3):
    """Equal within a share of the expected norm, which must not be zero."""
    actual, expected = torch.as_tensor(actual).detach().double(), torch.as_tensor(expected).detach().double()
    return bool(expected.norm() > 0 and (actual - expected).norm() <= tolerance * expected.norm())


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def adain(z, mean, var):
    """SAR's Eq. 7 through torch's own instance normalisation."""
    return torch.nn.functional.instance_norm(z.contiguous(), eps=1e-5) * (var + 1e-5).sqrt() + mean
