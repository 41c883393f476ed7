# /// script
# requires-python = ">=3.10"
# dependencies = [
#   "torch>=2.11,<3", "numpy>=1.26,<3", "gymnasium>=1.4,<2", "tyro>=1.0.17,<2", "tensorboard>=2.22,<3",
#   "tqdm>=4.70,<5", "imageio[pyav]>=2.38,<3",
#   "procgen==0.10.7; python_version < '3.11'", "envpool>=1.2.5,<1.3; python_version >= '3.11'",
#   "PyQt5-Qt5>=5.15.19,<5.16; python_version >= '3.11' and sys_platform == 'linux'",
# ]
# ///
"""The baselines of the SAR paper on Procgen, or on any Gymnasium environment with images and discrete actions.

PPO, RAD, MixStyle, DrAC, UCB-DrAC, Meta-DrAC and DARL share one PPO. Each has a section with its
paper. A section that you do not need can be deleted.

    python ppo_procgen_baselines.py --algo ucb_drac --env-id starpilot

The sections to read: Args, Networks, PPO's equations, Players, PPO, one for each baseline, Rollouts, Training.
Below the line of = signs: defaults, speed, environments, evaluation, checkpoints and the command line.
"""

import contextlib
import copy
import ctypes
import difflib
import fcntl
import functools
import glob
import importlib.metadata
import importlib.util
import inspect
import io
import json
import math
import os
import pickle
import random
import re
import resource
import shlex
import shutil
import signal
import sys
import sysconfig
import textwrap
import time
import traceback
import uuid
import warnings
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import MISSING, asdict, dataclass, field, fields
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import torch
import torch._dynamo  # loads Triton now: after Mesa has rendered, their two copies of LLVM crash the process
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT = "ppo_procgen_baselines"
RELEASES = (2309767376, 1349845434)  # checksums that tell our code from an edited copy
Losses = dict[str, Tensor]
Gradients = dict[str, Sequence[Tensor]]


@dataclass
class Args:
    """Train a baseline on PPO. The defaults are those of Table S1 of the SAR paper."""

    algo: Literal["ppo", "rad", "drac", "ucb_drac", "meta_drac", "mixstyle", "darl"] = "ppo"
    """the baseline"""
    env_id: str = "starpilot"
    """a Procgen game, or a Gymnasium id with images and discrete actions"""
    exp_name: str = "ppo"
    """the name of this experiment; by default the baseline's"""
    seed: int = 1
    """the seed of every random stream"""
    total_timesteps: int = 100_000_000
    """agent steps to train for, rounded up to whole rollouts"""

    # The baselines' own
    augmentation: Literal[
        "none", "translate", "color_cutout", "cutout", "grayscale", "flip", "rotate", "random_conv", "color_jitter"
    ] = "none"
    """rad, drac: the augmentation; their default is translate"""
    drac_coef: float = 0.1
    """drac, ucb_drac, meta_drac: α_r, the weight of the policy's and the value's regulariser"""
    ucb_coef: float = 0.1
    """ucb_drac: c, the weight of the bandit's exploration bonus"""
    ucb_window: int = 10
    """ucb_drac: K, the rollouts over which an augmentation's return is averaged"""
    meta_grad_clip: float = 100.0
    """meta_drac: the largest norm of the meta-gradient"""
    domain_coef: float = 0.9
    """darl: d, the weight of the level classifier's loss"""
    revision: Literal[1, 2] = field(default=2, kw_only=True)
    """darl: 2 normalises what the classifier reads; 1 is what runs of format 1 began with"""

    # PPO
    encoder: Literal["impala", "impoola"] = field(default="impala", kw_only=True)
    """flatten the last map, or average it over its cells (Trumpp et al., 2025)"""
    encoder_width: int = field(default=1, kw_only=True)
    """multiplies the channels of every convolution; Impoola's authors default to 2"""
    learning_rate: float = 5e-4
    """the learning rate of every Adam"""
    num_envs: int = 64
    """parallel environments"""
    num_steps: int = 256
    """steps of each environment in a rollout"""
    num_minibatches: int = 8
    """minibatches in an epoch"""
    update_epochs: int = 3
    """passes over each rollout"""
    gamma: float = 0.999
    """the discount, of the returns"""
    reward_gamma: float = field(default=0.99, kw_only=True)
    """the discount of the return whose spread divides the rewards"""
    gae_lambda: float = 0.95
    """the decay of generalized advantage estimation"""
    clip_coef: float = 0.2
    """ε, the clipping range of the probability ratio and of the value"""
    ent_coef: float = 0.01
    """the weight of the entropy bonus"""
    vf_coef: float = 0.5
    """the weight of the value loss"""
    max_grad_norm: float = 0.5
    """the largest gradient norm of each optimiser"""

    # Levels and evaluation
    distribution_mode: Literal["easy", "hard"] = "easy"
    """Procgen's difficulty"""
    num_levels: int = 200
    """training levels; all later levels are test levels. 0 trains and tests on all"""
    eval_suites: tuple[str, ...] = ("train", "test")
    """`train`, `test` or Gymnasium ids; a Gymnasium environment defaults to itself"""
    eval_every: int = 250_000
    """steps between tests of up to 10 episodes during training; 0 for none"""
    eval_episodes: int = 100
    """episodes per suite at the end"""

    # The run and the machine
    run_dir: str = ""
    """where the run is written; by default runs/{env_id}__{exp_name}__{seed}__{time}"""
    resume: bool = False
    """continue the run in --run-dir with its stored settings"""
    checkpoint_seconds: float = 120.0
    """seconds between checkpoints"""
    cuda: bool = True
    """use CUDA where there is one"""
    amp: bool = True
    """run the convolutions in bfloat16 where the device has it"""
    compile: bool = field(default_factory=torch.cuda.is_available)
    """use torch.compile, with CUDA graphs on CUDA; on by default where there is CUDA"""
    chunk_size: int = 64
    """frames that a CPU differentiates at once, so that they stay in its cache"""
    torch_deterministic: bool = True
    """make cuDNN deterministic"""
    track: bool = False
    """copy the logs to Weights & Biases"""
    wandb_project_name: str = "sar-ear"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""
    capture_video: bool = False
    """save one episode of every evaluation under videos/"""
    keep_weights: bool = field(default=False, kw_only=True)
    """save the agent of every evaluation under weights/"""

    # An environment of your own
    from_pixels: bool = False
    """train on what a Gymnasium environment renders"""
    obs_key: str = ""
    """the image in a Dict observation"""
    image_layout: Literal["auto", "channels_first", "channels_last", "legacy"] = field(default="auto", kw_only=True)
    """where an image has its channels; `legacy` reads frames as the runs from before this flag did"""
    env_kwargs: str = "{}"
    """arguments for `gym.make`, as JSON"""
    eval_max_steps: int = 30_000
    """steps after which a test episode that has not ended is cut, with a warning"""
    image_size: int = 0
    """resize frames to this side; 0 keeps them as they are, and --from-pixels defaults to 64"""
    frame_stack: int = 1
    """frames in an observation"""


# ---------------------------------------- Networks ----------------------------------------


class Average(nn.Module):
    """Global average pooling, which turns the IMPALA network into Impoola."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


def conv(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = conv(channels, channels)
        self.second = conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()  # the skip carries relu(x), as in the networks behind the paper's numbers
        return self.second(self.first(x).relu_()).add_(x)  # x + second(relu(first(x))), in place


def impala_block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs), nn.MaxPool2d(3, 2, 1), Residual(outputs), Residual(outputs))


class Agent(nn.Module):
    """The IMPALA actor-critic, cut after its second block, where styles are changed."""

    def __init__(self, obs_shape: Sequence[int], num_actions: int, encoder: str = "impala", scale: int = 1) -> None:
        super().__init__()
        height, width, channels = obs_shape
        self.early = Mixed(impala_block(channels, 16 * scale), impala_block(16 * scale, 32 * scale))
        self.z_shape = output_shape(self.early, (channels, height, width))
        last = impala_block(32 * scale, 32 * scale), nn.ReLU(), Average() if encoder == "impoola" else Flatten()
        (size,) = output_shape(nn.Sequential(*last), self.z_shape)
        self.late = Mixed(*last, linear(size, 256, 2**0.5), nn.ReLU())
        self.actor = linear(256, num_actions, gain=0.01)
        self.critic = linear(256, 1)

    def encode(self, obs: Tensor) -> Tensor:
        return self.early(obs / 255)  # (B, 3, 64, 64) in [0, 255] -> z, (B, 32, 16, 16)

    def heads(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.float()
        return self.actor(hidden).log_softmax(1), self.critic(hidden).squeeze(1)  # log π (B, A), V (B,)

    def decide(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.heads(self.late(z))

    @torch.no_grad()
    def act(self, frames: np.ndarray) -> np.ndarray:
        """Samples one action for each uint8 frame of a (B, H, W, C) array."""
        obs = torch.as_tensor(frames, device=self.actor.weight.device).permute(0, 3, 1, 2)
        log_pi, _ = self.decide(self.encode(obs))
        return sample(log_pi).cpu().numpy()


def sample(log_pi: Tensor) -> Tensor:
    """Draws from each categorical distribution by the Gumbel trick, which never waits for the host."""
    return (log_pi - (-torch.rand_like(log_pi).log()).log()).argmax(1)


# ---------------------------------------- PPO's equations ----------------------------------------


def generalized_advantages(rewards: Tensor, values: Tensor, dones: Tensor, gamma: float, decay: float) -> Tensor:
    """A_t of Eq. 1, by GAE. `rewards` and `dones` are (T, N); `values` is (T + 1, N)."""
    discounts = gamma * (1 - dones)
    advantages = rewards + discounts * values[1:] - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decay * discounts[t] * advantages[t + 1]
    return advantages


def actor_loss(log_ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
    """Eq. 2: the clipped surrogate."""
    ratio = log_ratio.exp()
    return -torch.min(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage).mean()


def critic_loss(value: Tensor, old_value: Tensor, target: Tensor, epsilon: float) -> Tensor:
    """Eq. 3, halved and clipped as in the authors' code."""
    clipped = old_value + (value - old_value).clamp(-epsilon, epsilon)
    return 0.5 * torch.max((value - target) ** 2, (clipped - target) ** 2).mean()


def ppo_loss(log_pi: Tensor, value: Tensor, batch: "Batch", args: Args) -> tuple[Tensor, Losses]:
    """Eq. 2 and 3 with the entropy bonus, and the terms to log."""
    log_ratio = log_pi.gather(1, batch.action[:, None]).squeeze(1) - batch.log_prob
    l_actor = actor_loss(log_ratio, batch.advantage, args.clip_coef)
    l_critic = critic_loss(value, batch.value, batch.value_target, args.clip_coef)
    entropy = -(log_pi.exp() * log_pi).sum(1).mean()
    logs = {"policy_loss": l_actor, "value_loss": l_critic, "entropy": entropy}
    logs["approx_kl"] = (log_ratio.expm1() - log_ratio).mean()
    logs["clipfrac"] = (log_ratio.expm1().abs() > args.clip_coef).float().mean()
    return l_actor + args.vf_coef * l_critic - args.ent_coef * entropy, logs


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL[p ‖ q], averaged over the batch."""
    return (log_p.exp() * (log_p - log_q)).sum(1).mean()


# ---------------------------------------- Players ----------------------------------------


class Learner(nn.Module):
    """A game between players. Each has its own parameters, its own Adam and its own loss."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.device, self.dtype = device_and_dtype(args)
        self.players: dict[str, list[nn.Parameter]] = {}
        self.optimizers: dict[str, torch.optim.Adam] = {}
        self.reached: set[nn.Parameter] = set()  # by any term; a run stops if no player trains one of these
        self.begun: set[str] = set()
        self.frozen: list[nn.Module] = []
        self.fast_gradients = self.compiled(self.gradients)

    def add_player(self, name: str, parameters: Iterable[nn.Parameter], lr: float, **adam: Any) -> None:
        """Gives parameters to a player. One that exists keeps its Adam and the parameters that it has."""
        given = list(parameters)
        known = set(self.players.get(name, []))
        new = [parameter for parameter in given if parameter not in known]
        self.players.setdefault(name, []).extend(new)
        if not known:
            self.optimizers[name] = torch.optim.Adam(new, lr, fused=True, **adam)
        elif known <= set(given):  # these settings are then for all of them
            group = self.optimizers[name].param_groups[0]
            group.update(params=group["params"] + new, lr=lr, **adam)
        else:
            self.optimizers[name].add_param_group({"params": new, "lr": lr, **adam})

    def ready(self) -> Any:
        """Moves to the device, and takes whatever has been frozen away from the players."""
        self.players = {name: [each for each in own if each.requires_grad] for name, own in self.players.items()}
        self.frozen = frozen_modules(self)
        return self.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        for module in self.frozen:  # so that their statistics stay as they are
            module.eval()
        return self

    def minimize(self, objective: Callable[..., tuple[Losses, Losses]], *inputs: Any) -> Losses:
        """One forward pass, then a backward pass and a step of Adam for each player. Returns the terms to log."""
        losses, logs = self.fused(objective)(*inputs)
        grads, logs = self.differentiate(losses, logs)
        self.descend(grads)
        return logs

    def gradients(self, objective: Callable[..., tuple[Losses, Losses]], *inputs: Any) -> tuple[Gradients, Losses]:
        """The gradient of each player's loss for that player alone, so no loss needs a `detach` to spare another."""
        losses, logs = objective(*inputs)
        grads: Gradients = {}
        for name, loss in losses.items():
            if self.players[name]:
                grads[name] = torch.autograd.grad(loss, self.players[name], retain_graph=True)
        return grads, {name: value.detach() for name, value in logs.items()}

    def differentiate(self, losses: dict[str, Any], logs: Losses) -> tuple[Gradients, Losses]:
        """The gradients of these losses, unless `fused` has already put them in the losses' place."""
        if not all(map(torch.is_tensor, losses.values())):
            return losses, logs
        self.reached |= reached_parameters(self, losses, logs)
        return self.gradients(lambda: (losses, logs))

    def descend(self, grads: Gradients, max_norm: float | None = None) -> None:
        for name, player_grads in grads.items():
            # Fused Adam reads a gradient in the memory layout of its parameter.
            for parameter, grad in zip(self.players[name], player_grads, strict=True):
                same_layout = grad.stride() == parameter.stride()
                parameter.grad = grad if same_layout else torch.empty_like(parameter).copy_(grad)
            if max_norm is not None:
                nn.utils.clip_grad_norm_(self.players[name], max_norm, foreach=True)
            self.optimizers[name].step()
            self.optimizers[name].zero_grad()

    def fused(self, objective: Callable[..., tuple[Losses, Losses]]) -> Callable[..., tuple[dict[str, Any], Losses]]:
        """`objective` itself. With --compile, from the second call on, one graph of it and its backward passes."""
        if self.args.compile and objective.__name__ in self.begun:
            return functools.partial(self.fast_gradients, objective)
        self.begun.add(objective.__name__)
        return objective

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return as_one_graph(function, self.device) if self.args.compile else function


# ---------------------------------------- PPO ----------------------------------------


class Batch(NamedTuple):
    obs: Tensor  # (B, H, W, C), uint8
    level: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    value_target: Tensor

    def take(self, indices: Tensor) -> "Batch":
        return Batch(*(tensor.index_select(0, indices) for tensor in self))


class PPO(Learner):
    def __init__(self, args: Args, obs_shape: Sequence[int], num_actions: int) -> None:
        super().__init__(args)
        self.agent = Agent(obs_shape, num_actions, args.encoder, args.encoder_width)
        self.add_player("agent", self.agent.parameters(), args.learning_rate, eps=1e-5)
        self.fast_act = self.compiled(self.act)
        self.report: Callable[[str], None] = lambda doing: None  # tells the log what a long update is doing

    def pixels(self, frames: Tensor, augmentation: str = "none") -> Tensor:
        """The network's input for uint8 frames. Its type sets the precision of the convolutions."""
        return AUGMENTATIONS[augmentation](frames.permute(0, 3, 1, 2)).to(self.dtype)

    def features(self, obs: Tensor) -> Tensor:
        return self.agent.encode(obs)

    @torch.no_grad()
    def act(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Actions for a rollout, their log-probabilities, and the values."""
        log_pi, value = self.agent.decide(self.features(self.pixels(frames)))
        action = sample(log_pi)
        return action, log_pi.gather(1, action[:, None]).squeeze(1), value

    def losses(self, batch: Batch) -> tuple[Losses, Losses]:
        """Each player's loss, and the terms to log."""
        z = self.features(self.pixels(batch.obs, self.args.augmentation))
        loss, logs = ppo_loss(*self.agent.decide(z), batch, self.args)
        return {"agent": loss}, logs

    def schedule(self, step: int) -> None:
        """Sets what changes with time, before an update. A compiled loss must not read the step itself."""

    def chunks(self, indices: Tensor) -> Sequence[Tensor]:
        return indices.split(self.args.chunk_size) if self.device.type == "cpu" else [indices]

    def update_minibatch(self, rollout: Batch, indices: Tensor) -> Losses:
        """One step of each player's Adam, on the gradient of its loss in `self.losses`."""
        grads, logs = mean_over_chunks(self, rollout, indices)
        self.descend(grads, self.args.max_grad_norm)
        return logs

    def update(self, rollout: Batch, step: int) -> Losses:
        """All epochs on the rollout that began at `step`. Returns the mean of each logged term."""
        self.schedule(step)
        logs = []
        for epoch in range(self.args.update_epochs):
            order = torch.randperm(len(rollout.obs), device=self.device)
            for indices in order.tensor_split(self.args.num_minibatches):
                stop_if_asked()
                self.report(f"epoch {epoch + 1} of {self.args.update_epochs}")
                logs.append(self.update_minibatch(rollout, indices))
        return {name: torch.stack([log[name] for log in logs]).mean() for name in logs[0]}


# ---------------------------------------- Plain PPO ----------------------------------------


class Baseline(PPO):
    """Plain PPO (Schulman et al., 2017)."""

    flags: ClassVar[tuple[str, ...]] = ()  # that apply to this baseline and not to all
    defaults: ClassVar[dict[str, Any]] = {}


ALGORITHMS: dict[str, type[Baseline]] = {"ppo": Baseline}


# ---------------------------------------- RAD ----------------------------------------


class RAD(Baseline):
    """Laskin et al., "Reinforcement Learning with Augmented Data", NeurIPS 2020: PPO's update on augmented frames."""

    flags, defaults = ("augmentation",), {"augmentation": "translate"}


ALGORITHMS["rad"] = RAD


# ---------------------------------------- MixStyle ----------------------------------------


class Style(NamedTuple):
    mean: Tensor  # (B, C, 1, 1)
    var: Tensor


class Moments(torch.autograd.Function):
    """Autograd would derive the same gradient, but through several float32 copies of the whole map."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> tuple[Tensor, Tensor]:
        wide = z.to(torch.float32, copy=True)
        mean = wide.mean((2, 3), keepdim=True)
        ctx.save_for_backward(z, mean)
        return mean, wide.sub_(mean).square_().mean((2, 3), keepdim=True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        z, mean = ctx.saved_tensors
        d_mean, d_var = (grad / (z.shape[2] * z.shape[3]) for grad in grads)
        return affine(z, 2 * d_var, d_mean - 2 * d_var * mean)


def affine(z: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (z * scale.to(z.dtype)).add_(shift.to(z.dtype))


def style_of(z: Tensor) -> Style:
    """Eq. 8: μ(z) and σ(z)², for each channel of each sample."""
    return Style(*Moments.apply(z))  # z.mean((2, 3)), z.var((2, 3), correction=0)


def restyle(z: Tensor, old: Style, new: Style) -> Tensor:
    """Eq. 7, where z has the style `old`. It is Eq. 9 with another sample's style, and Eq. 10 with the generator's."""
    scale = ((new.var + 1e-5) / (old.var + 1e-5)).sqrt()
    return affine(z, scale, new.mean - old.mean * scale)  # γ (z - μ) / σ + β


def mix_styles(style: Style, swap: bool = False) -> Style:
    """Eq. 9 swaps each style for another sample's. The authors' code goes a uniform share of that way."""
    partner = torch.rand(len(style.mean), device=style.mean.device).argsort()
    share = 1.0 if swap else torch.rand_like(style.mean[:, :1])
    return Style(style.mean.lerp(style.mean[partner], share), style.var.lerp(style.var[partner], share))


class MixStyle(Baseline):
    """Zhou et al., "Domain Generalization with MixStyle", ICLR 2021, as the layer that SAR builds on."""

    def features(self, obs: Tensor) -> Tensor:
        z = self.agent.encode(obs)
        style = style_of(z)
        return restyle(z, style, mix_styles(style))


ALGORITHMS["mixstyle"] = MixStyle


# ---------------------------------------- DrAC ----------------------------------------


def drac_regularizers(log_pi: Tensor, value: Tensor, log_pi_aug: Tensor, value_aug: Tensor) -> Losses:
    """G_π and G_V, which pull the outputs for an augmented frame towards those for the clean one."""
    return {
        "policy_regularizer": kl_divergence(log_pi.detach(), log_pi_aug),
        "value_regularizer": 0.5 * F.mse_loss(value_aug, value.detach()),
    }


class DrAC(Baseline):
    """Raileanu et al., "Automatic Data Augmentation for Generalization in Reinforcement Learning", NeurIPS 2021."""

    flags: ClassVar[tuple[str, ...]] = ("augmentation", "drac_coef")
    defaults = {"augmentation": "translate"}

    def augmented(self, frames: Tensor) -> Tensor:
        return self.pixels(frames, self.args.augmentation)

    def losses(self, batch: Batch) -> tuple[Losses, Losses]:
        clean = self.agent.decide(self.features(self.pixels(batch.obs)))
        loss, logs = ppo_loss(*clean, batch, self.args)
        terms = drac_regularizers(*clean, *self.agent.decide(self.features(self.augmented(batch.obs))))
        return {"agent": loss + self.args.drac_coef * sum(terms.values())}, logs | terms


class UCBDrAC(DrAC):
    """DrAC, where a bandit picks the augmentation of each update by the returns that followed it."""

    flags, defaults = ("drac_coef", "ucb_coef", "ucb_window"), {}

    def __init__(self, args: Args, obs_shape: Sequence[int], num_actions: int) -> None:
        super().__init__(args, obs_shape, num_actions)
        self.returns: dict[str, list[float]] = {arm: [] for arm in AUGMENTATIONS if arm != "none"}
        self.arm = "none"

    def get_extra_state(self) -> tuple[str, dict[str, list[float]]]:
        return self.arm, self.returns

    def set_extra_state(self, state: tuple[str, dict[str, list[float]]]) -> None:
        self.arm, self.returns = state

    def upper_bound(self, arm: str) -> float:
        """Q + c √(ln t / N), where Q starts at 0, and N and t at 1."""
        recent = self.returns[arm][-self.args.ucb_window :]
        t, n = 1 + sum(map(len, self.returns.values())), 1 + len(self.returns[arm])
        return sum(recent) / max(len(recent), 1) + self.args.ucb_coef * math.sqrt(math.log(t) / n)

    def augmented(self, frames: Tensor) -> Tensor:
        return self.pixels(frames, self.arm)

    def update(self, rollout: Batch, step: int) -> Losses:
        arm, returns = self.arm, self.returns
        if arm != "none":  # this rollout came from the policy that the last arm trained
            self.returns = returns | {arm: [*returns[arm], rollout.value_target.mean().item()]}
        self.arm = max(self.returns, key=self.upper_bound)
        try:
            return super().update(rollout, step) | {"ucb_arm": torch.tensor(list(returns).index(self.arm))}
        except Stopped:  # the step has not advanced, so the resumed run will reward that arm
            self.arm, self.returns = arm, returns
            raise


class MetaDrAC(DrAC):
    """DrAC, where the augmentation is a convolution, learned as in MAML on a held-out tenth of each rollout."""

    flags, defaults = ("drac_coef", "meta_grad_clip"), {}

    def __init__(self, args: Args, obs_shape: Sequence[int], num_actions: int) -> None:
        super().__init__(args, obs_shape, num_actions)
        self.augmenter = conv(obs_shape[2], obs_shape[2])
        self.add_player("augmenter", self.augmenter.parameters(), args.learning_rate, eps=1e-5)

    def augmented(self, frames: Tensor, weights: Sequence[Tensor] = ()) -> Tensor:
        weight, bias = weights or [parameter.detach() for parameter in self.augmenter.parameters()]
        return F.conv2d(frames.permute(0, 3, 1, 2).float(), weight, 255 * bias, padding=1).to(self.dtype)

    def augmenter_gradient(
        self, rollout: Batch, indices: Tensor, weights: Sequence[Tensor], along: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """The gradient of DrAC's loss for these weights, or the product of its Hessian with `along`."""
        total = [torch.zeros_like(weight) for weight in weights]
        for chunk in self.chunks(indices):
            frames = rollout.obs[chunk]
            with torch.no_grad():
                clean = self.agent.decide(self.features(self.pixels(frames)))
            terms = drac_regularizers(*clean, *self.agent.decide(self.features(self.augmented(frames, weights))))
            loss = self.args.drac_coef * torch.stack(list(terms.values())).sum()  # PPO's loss has no augmenter in it
            grads = torch.autograd.grad(loss, weights, create_graph=bool(along))
            grads = torch.autograd.grad(grads, weights, along) if along else grads
            torch._foreach_add_(total, grads, alpha=len(chunk) / len(indices))
        return total

    def meta_gradient(self, rollout: Batch, train: Tensor, test: Tensor) -> list[Tensor]:
        """d/dw L_test(w - η ∇L_train(w)) = (1 - η H_train) ∇L_test, in three passes that each fit in memory."""
        weights, rate = list[Tensor](self.augmenter.parameters()), self.args.learning_rate
        inner = self.augmenter_gradient(rollout, train, weights)
        outer = self.augmenter_gradient(rollout, test, [w - rate * g for w, g in zip(weights, inner, strict=True)])
        curvature = self.augmenter_gradient(rollout, train, weights, along=outer)
        return [grad - rate * bend for grad, bend in zip(outer, curvature, strict=True)]

    def update(self, rollout: Batch, step: int) -> Losses:
        size = len(rollout.obs)
        cut = size * 9 // 10
        logs = super().update(Batch(*(column[:cut] for column in rollout)), step)
        train = torch.randperm(cut, device=self.device)[: cut // self.args.num_minibatches]
        grads = self.meta_gradient(rollout, train, test=torch.arange(cut, size, device=self.device))
        logs["meta_gradient_norm"] = nn.utils.get_total_norm(grads)
        self.descend({"augmenter": grads}, self.args.meta_grad_clip)
        return logs


ALGORITHMS |= {"drac": DrAC, "ucb_drac": UCBDrAC, "meta_drac": MetaDrAC}


# ---------------------------------------- DARL ----------------------------------------


def reverse_gradient(x: Tensor, scale: Tensor) -> Tensor:
    """x itself, with its gradient multiplied by -scale."""
    return x.detach() - scale * (x - x.detach())


def reversal_schedule(progress: float) -> float:
    """Rises from 0 to 1, so that an untrained classifier does not steer the encoder (Ganin and Lempitsky, 2015)."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


class DARL(Baseline):
    """Li et al., "Domain Adversarial Reinforcement Learning", 2021: features from which no level can be told."""

    flags = ("domain_coef", "revision")

    def __init__(self, args: Args, obs_shape: Sequence[int], num_actions: int) -> None:
        super().__init__(args, obs_shape, num_actions)
        self.classifier = linear(256, args.num_levels)
        self.add_player("agent", self.parameters(), args.learning_rate, eps=1e-5)
        self.reversal = nn.Buffer(torch.zeros(()))

    def losses(self, batch: Batch) -> tuple[Losses, Losses]:
        hidden = self.agent.late(self.features(self.pixels(batch.obs))).float()
        loss, logs = ppo_loss(*self.agent.heads(hidden), batch, self.args)
        if self.args.revision == 2:  # or the encoder raises this loss without bound, by inflating its features
            hidden = F.layer_norm(hidden, hidden.shape[1:])
        logits = self.classifier(reverse_gradient(hidden, self.reversal))
        logs["domain"] = F.cross_entropy(logits, batch.level)
        logs["domain_accuracy"] = (logits.argmax(1) == batch.level).float().mean()
        return {"agent": loss + self.args.domain_coef * logs["domain"]}, logs

    def schedule(self, step: int) -> None:
        self.reversal.fill_(reversal_schedule(step / self.args.total_timesteps))


ALGORITHMS["darl"] = DARL


# ---------------------------------------- The chosen baseline ----------------------------------------


def make_learner(args: Args, obs_shape: Sequence[int], num_actions: int) -> PPO:
    learner = ALGORITHMS[args.algo](args, obs_shape, num_actions)
    return learner.ready()


# ---------------------------------------- Rollouts ----------------------------------------


class RewardNormalizer:
    """Divides rewards by the running standard deviation of the discounted return."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self.gamma = gamma
        self.returns = np.zeros(num_envs)
        self.count, self.mean, self.var = 1e-4, 0.0, 1.0

    def __call__(self, rewards: np.ndarray, dones: np.ndarray) -> np.ndarray:
        self.returns = self.gamma * self.returns + rewards
        self.count += len(rewards)
        share = len(rewards) / self.count
        gap = self.returns.mean() - self.mean
        self.mean += share * gap
        self.var += share * (self.returns.var() - self.var + (1 - share) * gap**2)
        self.returns[dones] = 0
        return np.clip(rewards / math.sqrt(self.var + 1e-8), -10, 10)

    def state_dict(self) -> list[float]:
        return [float(self.count), float(self.mean), float(self.var)]

    def load_state_dict(self, state: list[float]) -> None:
        self.count, self.mean, self.var = state


class Collector:
    """Plays the policy and keeps one rollout on the learner's device, its frames as uint8."""

    def __init__(self, learner: PPO, envs: "Envs", normalize: RewardNormalizer) -> None:
        self.learner, self.envs, self.normalize = learner, envs, normalize
        shape, device = (learner.args.num_steps, learner.args.num_envs), learner.device
        self.obs = torch.empty((*shape, *envs.obs_shape), dtype=torch.uint8, device=device)
        self.actions = torch.empty(shape, dtype=torch.long, device=device)
        self.log_probs = torch.empty(shape, device=device)
        self.values = torch.empty((shape[0] + 1, shape[1]), device=device)
        self.last = envs.reset()
        self.scores = np.zeros(shape[1])

    def collect(self, progress: Callable[[int], Any] = lambda steps: None) -> tuple[Batch, list[float]]:
        """One rollout, and the raw returns of the episodes that ended in it."""
        args, device, act = self.learner.args, self.learner.device, self.learner.fast_act
        rewards, dones, levels = np.zeros((3, args.num_steps, args.num_envs), np.float32)
        episode_returns: list[float] = []
        for t in range(args.num_steps):
            stop_if_asked()
            self.obs[t] = torch.from_numpy(self.last.obs)
            levels[t] = self.last.level
            self.actions[t], self.log_probs[t], self.values[t] = act(self.obs[t])
            step = self.last = self.envs.step(self.actions[t].cpu().numpy())
            rewards[t] = self.normalize(step.reward, step.done)
            dones[t] = step.done
            if step.timed_out:  # the episode would have gone on, so its last frame has a value
                ended, frames = list(step.timed_out), step.obs.copy()
                frames[ended] = list(step.timed_out.values())
                rewards[t, ended] += args.gamma * act(torch.from_numpy(frames).to(device))[2].cpu().numpy()[ended]
            self.scores += step.reward
            episode_returns += self.scores[step.done].tolist()
            self.scores[step.done] = 0
            progress(args.num_envs)
        self.values[-1] = act(torch.from_numpy(self.last.obs).to(device))[2]

        reward, done, level = torch.from_numpy(np.stack([rewards, dones, levels])).to(device)
        advantage = generalized_advantages(reward, self.values, done, args.gamma, args.gae_lambda)
        normalized = (advantage - advantage.mean()) / (advantage.std() + 1e-5)
        value = self.values[:-1]
        columns = self.obs, level.long(), self.actions, self.log_probs, value, normalized, value + advantage
        return Batch(*(column.flatten(0, 1) for column in columns)), episode_returns


# ---------------------------------------- Training ----------------------------------------


def train(args: Args) -> None:
    torch.manual_seed(args.seed)
    seed_globals(args.seed)
    spaces = check_suites(args)
    check_sizes(args, spaces[0])
    learner = make_learner(args, *spaces)
    normalizer = RewardNormalizer(args.num_envs, args.reward_gamma)
    batch_size = args.num_envs * args.num_steps

    with Run(args, learner, spaces, normalizer=normalizer) as run:
        seed = derive_seed(args.seed, "rollout", run.step)
        with closing(make_envs(args, training_suite(args), args.num_envs, seed)) as envs:
            collector = Collector(learner, envs, normalizer)
            say(f"Training on {envs.definition}. A rollout takes {collector.obs.nbytes / 1e9:.2f} GB.")
            learner.report = lambda doing: run.advance(run.step, doing)
            while run.step < args.total_timesteps:
                run.evaluate_if_due(stride=batch_size)
                rollout, episode_returns = collector.collect(lambda _: learner.report("collecting"))
                logs = learner.update(rollout, run.step)
                run.step += batch_size
                run.log_returns(episode_returns)
                run.log_losses(logs)
                run.advance(run.step)
                run.save_if_due()
        run.finish(simulator_steps=run.step)


# ============================== The method ends here. The rest runs it, fast and safely. ==============================


# ---------------------------------------- Defaults ----------------------------------------


# The defaults of `Args` that a baseline or an environment replaces. Edit one there, and your value wins.
STOCK = {"exp_name": "ppo", "augmentation": "none", "eval_suites": ("train", "test"), "image_size": 0}


def make_args(**given: Any) -> Args:
    """The given settings, with this baseline's in place of the others."""
    env_id = given["env_id"] = canonical_env_id(given.get("env_id", Args.env_id))
    algo = given.get("algo", Args.algo)
    check_flags(algo, given)
    defaults: dict[str, Any] = {} if env_id in GAMES else {"eval_suites": (env_id,)}
    if given.get("from_pixels", Args.from_pixels):
        defaults["image_size"] = 64
    args = with_defaults(given, defaults | {"exp_name": algo} | ALGORITHMS[algo].defaults)
    check_args(args)
    check_ranges(args, ("ucb_window", "meta_grad_clip"), (), unsigned=("drac_coef", "ucb_coef", "domain_coef"))
    if algo == "darl" and (env_id not in GAMES or not args.num_levels):
        raise RunError("--algo darl classifies Procgen's levels, so it needs a game and --num-levels above 0.")
    if algo == "meta_drac" and args.num_envs * args.num_steps < 10 * args.num_minibatches:
        raise RunError("--algo meta_drac holds out a tenth of each rollout: raise --num-envs or --num-steps.")
    return args


# What a run did that was stored before these settings existed.
UNSAID = {"image_layout": "legacy"}


def format_1_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """What a run of format 1 did, where that is not today's default."""
    return {"reward_gamma": stored["gamma"]} | ({"revision": 1} if stored.get("algo") == "darl" else {})


def check_flags(algo: str, given: Iterable[str]) -> None:
    if algo not in ALGORITHMS:
        raise RunError(f"this script has no section for --algo {algo}, only for {', '.join(ALGORITHMS)}.")
    for name in given:
        owners = [owner for owner, baseline in ALGORITHMS.items() if name in baseline.flags]
        if owners and algo not in owners:
            raise RunError(f"{flag(name)} does not apply to --algo {algo}, only to {', '.join(owners)}.")


# ---------------------------------------- Augmentations ----------------------------------------


def translate(obs: Tensor) -> Tensor:
    """Shifts each frame by up to 12 pixels in 64, repeating its border."""
    count, _, height, width = obs.shape
    reach = height * 12 // 64
    shifts = torch.randint(-reach, reach + 1, (2, count, 1), device=obs.device)
    rows = (torch.arange(height, device=obs.device) + shifts[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=obs.device) + shifts[1]).clamp(0, width - 1)
    frames = torch.arange(count, device=obs.device)[:, None, None]
    return obs.permute(0, 2, 3, 1)[frames, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


def cutout(obs: Tensor, color: Tensor | int = 0) -> Tensor:
    """Paints the box of the authors' code: h by w pixels in 64, each 7 to 21, from (12 + h, 24 + w)."""
    count, _, height, width = obs.shape
    h, w = torch.randint(7, 22, (2, count, 1, 1, 1), device=obs.device)
    rows = torch.arange(height, device=obs.device)[:, None] * 64 // height - 12
    columns = torch.arange(width, device=obs.device) * 64 // width - 24
    box = ((h <= rows) & (rows < 2 * h)) & ((w <= columns) & (columns < 2 * w))
    return torch.where(~box, obs, color).contiguous(memory_format=torch.channels_last)


def color_cutout(obs: Tensor) -> Tensor:
    return cutout(obs, torch.randint(256, (*obs.shape[:2], 1, 1), device=obs.device, dtype=obs.dtype))


def random_choice(obs: Tensor, options: Sequence[Tensor]) -> Tensor:
    """For each frame, one of its versions."""
    pick = torch.randint(len(options), (len(obs), 1, 1, 1), device=obs.device)
    for index, option in enumerate(options):
        obs = torch.where(pick == index, option, obs)
    return obs.contiguous(memory_format=torch.channels_last)


def rotate(obs: Tensor) -> Tensor:
    """Turns each frame by a multiple of 90°, or of 180° if it is not square."""
    return random_choice(obs, [obs.rot90(k, (2, 3)) for k in range(0, 4, 1 if obs.shape[2] == obs.shape[3] else 2)])


def grayscale(obs: Tensor) -> Tensor:
    gray = 0.299 * obs[:, :1] + 0.587 * obs[:, 1:2] + 0.114 * obs[:, 2:] if obs.shape[1] == 3 else obs
    return gray.expand_as(obs).contiguous(memory_format=torch.channels_last)


def random_conv(obs: Tensor) -> Tensor:
    """Filters each frame with a 3 by 3 kernel of its own, drawn as Xavier's normal initialisation does."""
    count, channels, height, width = obs.shape
    kernels = torch.randn((count * channels, channels, 3, 3), device=obs.device) / math.sqrt(9 * channels)
    filtered = F.conv2d(obs.reshape(1, -1, height, width).float(), kernels, padding=1, groups=count)
    return filtered.reshape(obs.shape).contiguous(memory_format=torch.channels_last)


def recolor(frames: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor) -> Tensor:
    """Four (B,) adjustments of (B, T, C, H, W) frames in [0, 1], as one affine map of each pixel.

    The hue is in turns about the grey axis. Frames that are not RGB have no saturation and no hue.
    """
    brightness, contrast, saturation, angle = (
        x[:, None, None] for x in (brightness, contrast, saturation, math.tau * hue)
    )
    matrix = eye = torch.eye(frames.shape[2], device=frames.device)
    if len(eye) == 3:
        cross = (eye.roll(1, 0) - eye.roll(1, 1)) / math.sqrt(3)
        matrix = 1 / 3 + saturation * (angle.cos() * (eye - 1 / 3) + angle.sin() * cross)
    offset = brightness * (1 - contrast) * frames.mean((1, 2, 3, 4))[:, None, None]
    matrix, offset = (brightness * contrast * matrix).to(frames.dtype), offset.to(frames.dtype)
    return (matrix[:, None] @ frames.flatten(3)).add_(offset[:, None]).clamp_(0, 1).view_as(frames)


def color_jitter(obs: Tensor) -> Tensor:
    """Brightness, contrast and saturation within 40%, and any hue."""
    noise = 2 * torch.rand((4, len(obs)), device=obs.device) - 1
    brightness, contrast, saturation = 1 + 0.4 * noise[:3]
    jittered = recolor(obs[:, None].contiguous() / 255, brightness, contrast, saturation, 0.5 * noise[3])
    return (255 * jittered[:, 0]).contiguous(memory_format=torch.channels_last)


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda obs: obs,
    "translate": translate,
    "random_conv": random_conv,
    "grayscale": grayscale,
    "flip": lambda obs: random_choice(obs, [obs, obs.flip(2)]),
    "rotate": rotate,
    "cutout": cutout,
    "color_cutout": color_cutout,
    "color_jitter": color_jitter,
}


# ---------------------------------------- Fast layers ----------------------------------------


class Mixed(nn.Sequential):
    """Layers that keep float32 weights and compute in bfloat16 when their input is bfloat16."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
            return super().forward(x)


class Flatten(nn.Module):
    """Flattens in channels-last order, which needs no copy."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).flatten(1)


@torch.no_grad()
def output_shape(network: nn.Module, input_shape: Sequence[int]) -> tuple[int, ...]:
    """For one sample. A copy in evaluation mode computes it, so that no statistic moves."""
    return tuple(copy.deepcopy(network).eval()(torch.zeros(1, *input_shape)).shape[1:])


def mean_over_chunks(learner: PPO, rollout: Batch, indices: Tensor) -> tuple[Gradients, Losses]:
    """`learner.gradients(learner.losses, rollout.take(indices))`, on a CPU in chunks that stay in its cache."""
    grads: dict[str, Any] = {}
    logs: Losses = {}
    for chunk in learner.chunks(indices):
        share = len(chunk) / len(indices)
        chunk_grads, chunk_logs = learner.differentiate(*learner.fused(learner.losses)(rollout.take(chunk)))
        for name, parts in chunk_grads.items():
            if name in grads:
                torch._foreach_add_(grads[name], list(parts), alpha=share)
            else:
                grads[name] = torch._foreach_mul(list(parts), share)
        logs = {name: logs.get(name, 0) + share * value for name, value in chunk_logs.items()}
    return grads, logs


# ---------------------------------------- Environments ----------------------------------------

GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot"),
    *("heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)


class Step(NamedTuple):
    """Where an episode ended, `obs` and `level` already belong to the next one."""

    obs: np.ndarray  # (N, H, W, C), uint8
    level: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    timed_out: dict[int, np.ndarray]  # the last frame of each episode that a time limit cut
    success: dict[int, bool]


class Envs(Protocol):
    obs_shape: tuple[int, ...]
    num_actions: int
    definition: str

    def reset(self) -> Step: ...
    def step(self, actions: np.ndarray) -> Step: ...
    def close(self) -> None: ...


class ProcgenEnvs:
    """The games of the `procgen` package. Their own time-outs end an episode, as in the papers."""

    obs_shape: tuple[int, ...] = (64, 64, 3)
    num_actions = 15

    def __init__(self, game: str, mode: str, levels: range, count: int, seed: int) -> None:
        self.definition = f"{game}, {mode}, levels {levels[0]} to {levels[-1]}"
        threads = min(count, torch.get_num_threads())  # torch's share of the cores, which OMP_NUM_THREADS sets
        settings = {"start_level": levels.start, "num_levels": len(levels), "num_threads": threads}
        self.games = self.open(game, mode, count, seed, **settings)

    def open(self, game: str, mode: str, count: int, seed: int, **levels: int) -> Any:
        from procgen import ProcgenGym3Env

        return ProcgenGym3Env(count, game, distribution_mode=mode, rand_seed=seed, **levels)

    def observe(self) -> Step:
        reward, obs, first = self.games.observe()
        level = np.array([info["level_seed"] for info in self.games.get_info()])
        return Step(obs["rgb"], level, reward, first, {}, {})

    def reset(self) -> Step:
        return self.observe()

    def step(self, actions: np.ndarray) -> Step:
        self.games.act(actions)
        return self.observe()

    def close(self) -> None:
        self.games.close()


class EnvpoolEnvs(ProcgenEnvs):
    """The same games as `envpool` builds them, for the Pythons that `procgen` does not support."""

    def open(self, game: str, mode: str, count: int, seed: int, **levels: int) -> Any:
        if sys.platform == "linux":  # the games link to Qt 5, which a wheel supplies without root
            qt = importlib.metadata.distribution("PyQt5-Qt5").locate_file("PyQt5/Qt5/lib/libQt5Gui.so.5")
            ctypes.CDLL(str(qt))
        import envpool

        name = f"{game.title()}{mode.title()}-v0"
        return envpool.make_gymnasium(name, num_envs=count, seed=seed, channel_first=False, **levels)

    def reset(self) -> Step:
        obs, info = self.games.reset()
        return Step(obs, info["level_seed"], np.zeros(len(obs)), np.ones(len(obs), bool), {}, {})

    def step(self, actions: np.ndarray) -> Step:
        obs, reward, terminated, truncated, info = self.games.step(actions.astype(np.int32))
        done, level = terminated | truncated, info["level_seed"]
        if done.any():  # left alone, envpool would spend the next step on the reset and ignore its action
            first, info = self.games.reset(np.flatnonzero(done).astype(np.int32))
            obs[info["env_id"]], level[info["env_id"]] = first, info["level_seed"]
        return Step(obs, level, reward, done, {}, {})


class GymEnvs:
    """Copies of any Gymnasium environment with uint8 images and discrete actions."""

    def __init__(self, env_id: str, count: int, seed: int, args: Args | None = None, max_steps: int = 0) -> None:
        self.seed, self.definition = seed, env_id
        self.image = functools.partial(channels_last, layout=(args or Args).image_layout)
        self.envs = [make_gym_env(env_id, args) for _ in range(count)]
        if max_steps:
            self.envs = [gym.wrappers.TimeLimit(env, max_steps) for env in self.envs]
        actions = self.envs[0].action_space
        if isinstance(actions, gym.spaces.Box):
            raise RunError(f"{env_id} has actions {actions}. PPO needs discrete ones; the SAC scripts take a Box.")
        if not isinstance(actions, gym.spaces.Discrete):
            cure = "Number their combinations with gymnasium.wrappers.TransformAction."
            raise RunError(f"{env_id} has actions {actions}, and PPO makes one Discrete choice in a step. {cure}")
        self.num_actions, self.first_action = int(actions.n), int(actions.start)
        self.obs_shape: tuple[int, ...] = self.image(self.envs[0].observation_space.sample()).shape

    def reset(self) -> Step:
        obs = np.stack([self.image(env.reset(seed=self.seed + i)[0]) for i, env in enumerate(self.envs)])
        return Step(obs, np.zeros(len(obs)), np.zeros(len(obs)), np.ones(len(obs), bool), {}, {})

    def step(self, actions: np.ndarray) -> Step:
        count = len(self.envs)
        obs = np.empty((count, *self.obs_shape), np.uint8)
        step = Step(obs, np.zeros(count), np.zeros(count), np.zeros(count, bool), {}, {})
        for i, env in enumerate(self.envs):
            frame, step.reward[i], terminated, truncated, info = env.step(self.first_action + int(actions[i]))
            if truncated and not terminated:
                step.timed_out[i] = self.image(frame).copy()
            if "success" in info:
                step.success[i] = bool(info["success"])
            step.done[i] = terminated or truncated
            obs[i] = self.image(env.reset()[0] if step.done[i] else frame)
        return step

    def close(self) -> None:
        for env in self.envs:
            env.close()


class Framed:
    """Other environments, whose frames are resized to a square (unless `size` is 0) and stacked, the newest last."""

    def __init__(self, envs: Envs, size: int, stack: int) -> None:
        self.envs = envs
        self.num_actions, self.definition, self.close = envs.num_actions, envs.definition, envs.close
        height, width, self.channels = envs.obs_shape
        self.obs_shape: tuple[int, ...] = (size or height, size or width, stack * self.channels)
        self.stack = stack

    def resized(self, frames: np.ndarray) -> np.ndarray:
        images = torch.from_numpy(frames).permute(0, 3, 1, 2)
        return F.interpolate(images, self.obs_shape[:2], mode="bilinear", antialias=True).permute(0, 2, 3, 1).numpy()

    def reset(self) -> Step:
        step = self.envs.reset()
        self.obs = np.tile(self.resized(step.obs), self.stack)
        return step._replace(obs=self.obs)

    def step(self, actions: np.ndarray) -> Step:
        step, older = self.envs.step(actions), self.obs[..., self.channels :]
        last = {i: np.dstack([older[i], self.resized(frame[None])[0]]) for i, frame in step.timed_out.items()}
        frames = self.resized(step.obs)
        self.obs = np.concatenate([older, frames], axis=3)
        self.obs[step.done] = np.tile(frames[step.done], self.stack)
        return step._replace(obs=self.obs, timed_out=last)


def canonical_env_id(name: str) -> str:
    """A game's name from any of its usual spellings. A Gymnasium id stays as it is."""
    name = name.strip()
    game = re.sub(r"^(procgen:)?procgen[-_]|-v0$|[-_ ]", "", name.lower())
    if name not in gym.registry and game in GAMES:
        return game
    if name in gym.registry or ":" in name:
        return name
    raise RunError(f"unknown game {name!r}.{suggestion(game, [*GAMES, *gym.registry])} Games: {', '.join(GAMES)}.")


def training_suite(args: Args) -> str:
    return "train" if args.env_id in GAMES else args.env_id


def make_envs(args: Args, suite: str, count: int, seed: int, max_steps: int = 0) -> Envs:
    """`max_steps` limits the episodes of a Gymnasium environment. Procgen ends its own."""
    is_gym = suite in gym.registry or ":" in suite
    envs = GymEnvs(suite, count, seed, args, max_steps) if is_gym else make_games(args, suite, count, seed)
    return Framed(envs, args.image_size, args.frame_stack) if args.image_size or args.frame_stack > 1 else envs  # type: ignore[return-value]


def make_games(args: Args, suite: str, count: int, seed: int) -> Envs:
    if args.env_id not in GAMES or suite not in ("train", "test"):
        raise RunError(f"unknown suite {suite!r} for {args.env_id}. Use a Gymnasium id or, on Procgen, train or test.")
    levels = range(args.num_levels) if suite == "train" and args.num_levels else range(args.num_levels, 2**31 - 1)
    backend = ProcgenEnvs if importlib.util.find_spec("procgen") else EnvpoolEnvs
    try:
        return backend(args.env_id, args.distribution_mode, levels, count, seed)
    except (ImportError, OSError) as error:
        cure = "Install the `procgen` extra; on Linux it also needs libGL and glib (libgl1, libglib2.0-0)."
        raise RunError(f"cannot load Procgen: {error}. {cure}") from error


def check_suites(args: Args) -> tuple[tuple[int, ...], int]:
    """Opens every suite before training. Returns the shape of a frame and the number of actions."""
    spaces = {}
    for suite in dict.fromkeys([training_suite(args), *args.eval_suites]):
        with closing(make_envs(args, suite, 1, 0)) as envs:
            spaces[suite] = envs.obs_shape, envs.num_actions
            say(f"Suite {suite}: {envs.definition}")
            if suite not in ("train", "test"):
                warn_if_unseeded(suite, lambda: envs.reset().obs)
    if len(set(spaces.values())) > 1:
        raise RunError(f"all suites need the same frame shape and number of actions, but they have {spaces}.")
    return spaces[training_suite(args)]


# ---------------------------------------- Evaluation ----------------------------------------


def evaluate(agent: Any, args: Args, suite: str, episodes: int, seed: int, video: Path | None = None) -> dict[str, Any]:
    """Plays a fixed number of episodes in each environment: the first to finish would be the short ones.

    An agent with a memory has `for_episode`, which gives a fresh policy. It plays one episode at a time.
    """
    fresh = getattr(agent, "for_episode", None)
    count = 1 if fresh else min(episodes, args.num_envs)
    quota = np.bincount(np.arange(episodes) % count)
    scores, lengths, actions = np.zeros(count), np.zeros(count, int), np.zeros(count, int)
    solved: dict[int, bool] = {}
    returns, successes, frames = [], [], []
    filming = video is not None
    cut = False
    with own_random_stream(seed), closing(make_envs(args, suite, count, seed, args.eval_max_steps)) as envs:
        step, policy = envs.reset(), agent
        while quota.any():
            stop_if_asked()
            if filming:
                frames.append(step.obs[0].copy())
            policy = fresh() if fresh and not lengths[0] else policy
            actions[quota > 0] = policy.act(step.obs[quota > 0])
            step = envs.step(actions)
            scores, lengths = scores + step.reward, lengths + 1
            solved |= {i: solved.get(i, False) or success for i, success in step.success.items()}
            filming &= not step.done[0]
            for i in np.flatnonzero(step.done & (quota > 0)).tolist():
                returns.append(float(scores[i]))
                successes.append(solved.pop(i, None))
                cut |= i in step.timed_out and bool(lengths[i] == args.eval_max_steps)
                scores[i] = 0
                lengths[i] = 0
                quota[i] -= 1
    if video:
        write_video(video, frames)
    cut_at = args.eval_max_steps if cut else 0
    return evaluation_record(suite, {"definition": envs.definition}, returns, successes, cut_at)


# ---------------------------------------- Gymnasium ----------------------------------------


class Checked(gym.Wrapper):
    """Stops the run at the step where an environment fails or gives bad data, before any of it is learned from."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self.name, self.time = name, 0

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            if viewer := self.viewer():  # Gymnasium's MuJoCo would draw with whichever context was used last
                viewer.make_context_current()
            return method(*args, **kwargs)
        except KeyboardInterrupt:  # a second Ctrl-C, at a point where the run can still be saved
            stop_if_asked()
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise self.fault(f"raised {error!r} in {place.filename}:{place.lineno}") from error

    def viewer(self) -> Any:
        return getattr(getattr(self.unwrapped, "mujoco_renderer", None), "viewer", None)

    def fault(self, what: str) -> Exception:
        return EnvError(f"{self.name} {what}, at step {self.time} of an episode.")

    def frame(self, obs: Any) -> np.ndarray:
        space: Any = self.observation_space
        frame = np.asarray(obs)
        fits = frame.shape == space.shape and frame.dtype.kind in "buif"
        if not (fits and (frame.dtype == np.uint8 if space.dtype == np.uint8 else frame.astype(space.dtype) in space)):
            values = f"from {frame.min()} to {frame.max()}" if fits else textwrap.shorten(repr(obs), 60)
            raise self.fault(f"declares {space} but gave {frame.dtype} of shape {frame.shape}, {values}")
        return frame

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        self.time = 0
        if seed is not None:
            seed_globals(seed)
        obs, info = self.call(self.env.reset, seed=seed, options=options)
        if torch.cuda.is_available() and re.search("llvmpipe|softpipe", name := renderer()):
            cure = "Install NVIDIA's EGL: libnvidia-gl or, in a container, NVIDIA_DRIVER_CAPABILITIES=all."
            say_once(f"warning: rendering in software ({name}) beside a GPU, which will wait for it. {cure}")
        return self.frame(obs), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.time += 1
        obs, reward, terminated, truncated, info = self.call(self.env.step, action)
        number = np.asarray(reward)
        if number.size != 1 or number.dtype.kind not in "buif" or not abs(number.item()) < 3e38:  # float32's limit
            raise self.fault(f"gave the reward {reward}")
        success = {"success": info["is_success"]} if "is_success" in info else {}
        return self.frame(obs), float(number.item()), terminated, truncated, success | info

    def close(self) -> None:
        if (viewer := self.viewer()) and viewer.con:  # freed later, it would take another environment's buffers along
            viewer.con = self.call(viewer.con.free)
        super().close()


def open_gym_env(suite: str, args: Args) -> gym.Env:
    """`gym.make` for `module:Name-v0` or, with an `intensity` argument, `module:Name-v0:0.2`."""
    name, intensity = re.fullmatch(r"(.*?)(?::(\d*\.?\d+))?", suite, re.DOTALL).groups()  # type: ignore[union-attr]
    module, _, registered = name.rpartition(":")
    if module:
        importlib.import_module(module)
    kwargs = json.loads(args.env_kwargs) | ({"render_mode": "rgb_array"} if args.from_pixels else {})
    if (spec := gym.registry.get(registered)) and spec.entry_point:
        if suite != args.env_id:  # a test suite keeps the arguments that it was registered with
            kwargs |= {key: spec.kwargs[key] for key in kwargs.keys() & spec.kwargs}
        entry = spec.entry_point
        make = entry if callable(entry) else gym.envs.registration.load_env_creator(entry)
        if "run_args" in inspect.signature(make).parameters:
            kwargs["run_args"] = args
    if intensity:
        kwargs["intensity"] = float(intensity)
    env = gym.make(name, disable_env_checker=True, **kwargs)
    if args.from_pixels:
        env.reset(seed=0)  # MuJoCo aims its camera at the first scene that it draws, and that must not vary
        env = gym.wrappers.AddRenderObservation(env)
    return env


def make_gym_env(env_id: str, args: Args | None = None) -> gym.Env:
    """A Gymnasium environment whose observations are uint8 images."""
    args = args or Args()
    with explained(f"cannot make the Gymnasium environment {env_id!r}"):
        env = open_gym_env(env_id, args)
    keys = list(env.observation_space) if isinstance(env.observation_space, gym.spaces.Dict) else []
    if args.obs_key in keys:
        env = gym.wrappers.TransformObservation(env, itemgetter(args.obs_key), env.observation_space[args.obs_key])  # type: ignore[index]
    elif keys or args.obs_key:
        cure = f"Pick its image from {keys} with --obs-key, or add --from-pixels" if keys else "Drop --obs-key"
        raise RunError(f"{env_id} has {'a' if keys else 'no'} Dict of observations. {cure}.")
    space = env.observation_space
    if not isinstance(space, gym.spaces.Box) or len(space.shape) not in (2, 3, 4) or not space.is_bounded():
        cure = "Train on what it renders with --from-pixels. An image of another type needs finite bounds."
        raise RunError(f"{env_id} has observations {' '.join(str(space).split())}, not uint8 images. {cure}")
    env = Checked(env, env_id)
    return env if space.dtype == np.uint8 else Quantized(env, args.image_layout)


class Quantized(gym.ObservationWrapper):
    """Images of another type as uint8. Each value is scaled between its own bounds."""

    def __init__(self, env: Any, layout: str) -> None:
        super().__init__(env)
        self.low, self.high = env.observation_space.low.astype(float), env.observation_space.high.astype(float)
        if layout == "legacy":
            self.low, self.high = float(self.low.min()), float(self.high.max())
        self.scale = 255 / np.maximum(self.high - self.low, 1e-30).astype(float)
        self.layout = layout
        self.observation_space = gym.spaces.Box(0, 255, env.observation_space.shape, np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return (self.scale * (observation - self.low) + 0.5).astype(np.uint8)

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(**kwargs)
        spans = np.ptp(channels_last(self.scale * obs, self.layout), axis=(0, 1))
        if ((spans > 0) & (spans < 1)).any():
            say_once("warning: a channel of the image is flat in 256 levels. Declare bounds for each channel.")
        return self.observation(obs), info


def warn_if_unseeded(suite: str, first_frame: Callable[[], np.ndarray]) -> None:
    if not np.array_equal(first_frame(), first_frame()):
        say(f"warning: {suite} ignores the seed of its reset, so --seed will not fix this run.")


@contextlib.contextmanager
def explained(failure: str, cure: str = "") -> Iterator[None]:
    """Makes MuJoCo render headless, and turns what a simulator raises as it opens into one line."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads it once, at its first import
    try:
        yield
    except Exception as error:  # each OpenGL backend fails with exceptions of its own
        backend = os.environ.get("MUJOCO_GL")
        places = traceback.extract_tb(error.__traceback__)
        clues = f"{error} {' '.join(place.filename for place in places)}"
        if re.search(r"OpenGL|MUJOCO_GL|gladLoadGL|/(_render|egl|osmesa|glfw)/", clues):
            cures = {"egl": "Install libegl1 and libgl1-mesa-dri", "osmesa": "Install libosmesa6, or unset MUJOCO_GL"}
            failure = f"cannot render with OpenGL through {backend}"
            cure = cures.get(str(backend), "Unset MUJOCO_GL")
        cause = " ".join(str(error).split()).rstrip(".") or repr(error)
        raise RunError(f"{failure}: {cause}. {cure}".strip()) from error


def channels_last(frame: np.ndarray, layout: str = "auto") -> np.ndarray:
    """An (H, W), (C, H, W) or (H, W, C) image, or a stack of the last two kinds, as (H, W, channels)."""
    if np.ndim(frame) == 4:
        return np.concatenate([channels_last(single, layout) for single in frame], axis=2)
    if np.ndim(frame) < 3 or layout == "channels_last":
        return np.atleast_3d(frame)
    first, middle, last = np.shape(frame)
    if layout == "auto" and min(first, last) > 4 and middle not in (first, last):
        say_once(f"warning: taking {min(first, last)} for the channels of {np.shape(frame)}. Set --image-layout.")
    square_first = layout == "auto" and first == middle
    if layout == "channels_first" or (first < last and not square_first):
        return np.transpose(frame, (1, 2, 0))
    return np.asarray(frame)


# ---------------------------------------- Runs and checkpoints ----------------------------------------


FORMAT = 2  # of checkpoint.pt and results.json
SOURCE = Path(globals().get("__file__", f"{SCRIPT}.py")).resolve()  # a run names it, so that tools load a copy's code
SOURCE_TEXT = SOURCE.read_text(encoding="utf-8") if SOURCE.is_file() else ""
SOURCE_CHECKSUM = zlib.crc32(re.sub(r"(?m)^RELEASES = .*\n", "", SOURCE_TEXT).encode())
STOP_SIGNALS: list[int] = []


class RunError(Exception):
    """A problem that the user can cure, reported without a traceback."""


class EnvError(RunError):
    """An environment failed. All that came before is sound, so the run is saved."""


class Stopped(BaseException):
    """SIGINT or SIGTERM, raised at a point where the state is whole."""


def stop_if_asked() -> None:
    if STOP_SIGNALS:
        raise Stopped


def catch_signals() -> dict[int, Any]:
    """SIGTERM and one Ctrl-C ask for a checkpoint. A second Ctrl-C interrupts. Returns the earlier handlers."""

    def ask_to_stop(number: int, _: object) -> None:
        if number == signal.SIGINT and number in STOP_SIGNALS:
            raise KeyboardInterrupt
        STOP_SIGNALS.append(number)
        catch_signals()

    earlier = {int(number): signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM)}
    # Stuck in C, Python never runs a handler. This one then lapses at the first Ctrl-C, and the second kills.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "sysv_signal"):
        libc.signal.restype = ctypes.c_void_p
        libc.sysv_signal(signal.SIGINT, ctypes.c_void_p(libc.signal(signal.SIGINT, ctypes.c_void_p(signal.SIG_IGN))))
    return earlier


def say(line: str) -> None:
    tqdm.write(line)
    sys.stdout.flush()


say_once = functools.cache(say)


def derive_seed(seed: int, stream: str, step: int) -> int:
    """Unrelated seeds for different runs, uses and steps. Plain offsets would overlap between runs."""
    return int(np.random.SeedSequence([seed, zlib.crc32(stream.encode()), step]).generate_state(1)[0] >> 2)


def parameters_behind(terms: Iterable[Tensor]) -> set[nn.Parameter]:
    nodes: set[Any] = {term.grad_fn for term in terms} - {None}
    frontier = nodes.copy()
    while frontier := {parent for node in frontier for parent, _ in node.next_functions if parent} - nodes:
        nodes |= frontier
    return {node.variable for node in nodes if isinstance(getattr(node, "variable", None), nn.Parameter)}


def reached_parameters(learner: Learner, losses: Losses, logs: Losses) -> set[nn.Parameter]:
    """The parameters that any term depends on. Each loss must have a player, and reach all of that player's."""
    for name, loss in losses.items():
        if name not in learner.players:
            raise RunError(f"the loss {name!r} has no player. Call add_player, or join one of {[*learner.players]}.")
        if unused := set(learner.players[name]) - parameters_behind([loss]):
            raise RunError(f"the loss of the player {name!r} does not depend on its {name_of(learner, unused)}.")
    return parameters_behind([*losses.values(), *logs.values()])


def frozen_modules(learner: Learner) -> list[nn.Module]:
    """The parts of the agent whose parameters are all frozen, and their twins in a target network."""
    names = set()
    for name, module in learner.named_modules():
        if name.startswith("agent.") and {each.requires_grad for each in module.parameters()} == {False}:
            names |= {name, name.replace("agent.", "target_", 1)}
    return [module for name, module in learner.named_modules() if name in names]


def name_of(learner: Learner, parameters: set[nn.Parameter]) -> str:
    return next((name for name, each in learner.named_parameters() if each in parameters), "unregistered parameter")


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """After a crash or a full disk, `path` holds the old content or the new, and never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def save_tensors(path: Path, content: Any) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getbuffer())


def load_tensors(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify checksums
                raise zipfile.BadZipFile("wrong checksum")
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
        raise RunError(f"{path} is damaged. Restore it from a copy, or start again in a new --run-dir.") from error


def read_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    """The checkpoint in a folder, or at a path of its own, with the settings that format 1 left unsaid."""
    path = Path(run_dir).expanduser()
    path = path if path.is_file() else path / "checkpoint.pt"
    if not path.is_file():
        raise RunError(f"there is no checkpoint at {path}. Give the folder of an earlier run as --run-dir.")
    checkpoint = load_tensors(path)
    if not isinstance(checkpoint, dict) or checkpoint.get("format") not in (1, FORMAT):
        raise RunError(f"{path} is not a checkpoint of format 1 or {FORMAT}. Open it with the release that wrote it.")
    owner = Path(checkpoint.get("source", f"{checkpoint['script']}.py"))
    if checkpoint["script"] != SCRIPT or owner.stem not in (SCRIPT, SOURCE.stem):
        raise RunError(f"{path} belongs to {owner.name}. Open it with that script.")
    if unknown := checkpoint["args"].keys() - asdict(Args()).keys():
        raise RunError(f"{path} has settings that {SOURCE} lacks, {sorted(unknown)}. Open it with {owner}.")
    checkpoint["args"] = UNSAID | checkpoint["args"]
    if checkpoint["format"] == 1:
        checkpoint["args"] = format_1_settings(checkpoint["args"]) | checkpoint["args"]
    return checkpoint


def code_name(checksum: int = SOURCE_CHECKSUM) -> str:
    """Any of our releases is `stock`. An edited copy goes by its checksum."""
    return "stock" if checksum in RELEASES else f"{checksum:08x}"


def code_of(checkpoint: dict[str, Any]) -> list[str]:
    """Each code that has trained a run, in order."""
    return checkpoint.get("code") or [code_name(checkpoint.get("source_checksum", RELEASES[0]))]


def load_state(part: Any, state: Any) -> None:
    try:
        part.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        raise RunError(f"the checkpoint does not fit {SOURCE}: {textwrap.shorten(str(error), 300)}") from error


def load_agent(run_dir: str | Path, device: str = "cpu") -> Agent:
    """The trained agent of a run, of its checkpoint.pt or of an exported folder, ready for `act`."""
    checkpoint = read_checkpoint(run_dir)
    if code_of(checkpoint)[-1] != code_name():
        print(f"note: {SOURCE} is not the same code that trained {run_dir}.", file=sys.stderr)
    args = Args(**checkpoint["args"] | {"cuda": False, "compile": False})
    state = checkpoint["state"]
    with torch.random.fork_rng(devices=[]):
        learner = make_learner(args, *checkpoint["spaces"])
    if "learner" in state:
        load_state(learner, state["learner"])
    else:
        load_state(learner.agent, state["agent"])
    return learner.agent.to(device).eval()


def checksum_of(agent: nn.Module) -> int:
    """Ties a score to the weights that earned it. Their step does not, since a run can stop inside an update."""
    return zlib.crc32(b"".join(x.cpu().numpy().tobytes() for x in agent.state_dict().values() if torch.is_tensor(x)))


def evaluation_record(
    suite: str, about: dict[str, Any], returns: list[float], successes: list[bool | None], cut_at: int = 0
) -> dict[str, Any]:
    record = {"suite": suite, "data": None, "stand_in": False, **about, "returns": returns}
    if any(success is not None for success in successes):
        record["successes"] = [bool(success) for success in successes]
    if cut_at:
        say(f"warning: {suite} had episodes that did not end, and were cut at {cut_at} steps (--eval-max-steps).")
    return record | ({"cut_at": cut_at} if cut_at else {})


def add_record(results: dict[str, Any], record: dict[str, Any], force: bool = False) -> None:
    """Enters a test in the content of results.json, unless that has one with truer code or data, or more episodes."""
    suite, about = record["suite"], results["data"]["eval"]

    def worth(test: dict[str, Any], returns: list[float]) -> tuple[float, ...]:
        truth = "other_code" not in test, not test["stand_in"], bool(test["data"])
        return bool(np.isfinite(returns).all()), *truth, test.get("cut_at", math.inf), len(returns)

    if force or suite not in about or worth(record, record["returns"]) >= worth(about[suite], results["eval"][suite]):
        results["eval"][suite] = record["returns"]
        about[suite] = {key: record[key] for key in record if key not in ("step", "weights", "returns", "successes")}
        results["successes"].pop(suite, None)
        if "successes" in record:
            results["successes"][suite] = record["successes"]


def log_record(run_dir: Path, record: dict[str, Any]) -> None:
    path = run_dir / "evaluations.jsonl"
    write_atomically(path, (path.read_bytes() if path.exists() else b"") + json.dumps(record).encode() + b"\n")


def write_video(path: Path, frames: list[np.ndarray]) -> None:
    """Of (H, W, C) frames, the last three channels or, where they are no colours, the last."""
    path.parent.mkdir(exist_ok=True)
    frames = [x[..., [-1] * 3 if x.shape[2] % 3 else [-3, -2, -1]] for x in map(np.atleast_3d, frames)]
    video = iio.imwrite("<bytes>", frames, extension=".mp4", plugin="pyav", codec="vp9", fps=20)  # H.264: no odd sizes
    write_atomically(path, video)


def is_taken(folder: Path) -> bool:
    """Whether it holds anything, other than a run that failed before it had saved a step of Adam or a test."""
    with contextlib.suppress(RunError, OSError, KeyError, TypeError, IndexError):
        checkpoint = load_tensors(folder / "checkpoint.pt")
        moments = [part["state"] for name, part in checkpoint["state"].items() if name.endswith("_optimizer")]
        return not moments or any(moments) or len(checkpoint.get("code", ())) > 1 or any(folder.glob("*.json*"))
    return any(folder.glob("[!.]*"))


class Run:
    """A run folder: its lock, logs, checkpoint and results. `parts` are saved beside the learner."""

    def __init__(self, args: Args, learner: Any, spaces: tuple[Sequence[int], int], **parts: Any) -> None:
        self.args, self.learner, self.spaces = args, learner, spaces
        self.dir, self.id = Path(args.run_dir), uuid.uuid4().hex
        optimizers = {f"{name}_optimizer": optimizer for name, optimizer in learner.optimizers.items()}
        self.parts = {"learner": learner, **optimizers, **parts}
        self.step = self.first_step = 0
        self.code = [code_name()]
        self.saved_at, self.next_line = time.monotonic(), 0.0
        self.recent_returns: deque[float] = deque(maxlen=20)

    def __enter__(self) -> "Run":
        args = self.args
        if set().union(*self.learner.players.values()) - set(self.learner.parameters()):
            raise RunError("a player has parameters that no checkpoint would hold. Keep modules in an nn.ModuleList.")
        self.dir.mkdir(parents=True, exist_ok=True)
        if not args.resume and is_taken(self.dir):
            raise RunError(f"{self.dir} is taken. Add --resume to continue that run, or choose another --run-dir.")
        self.lock = (self.dir / ".lock").open("w")
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"another process is training in {self.dir}. Stop it, or wait for it.") from None
        if args.resume:
            self.restore()
        else:
            self.save()
        if args.track:
            import wandb

            where: Any = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": self.dir.name}
            wandb.init(**where, id=self.id, resume="allow", config=asdict(args), sync_tensorboard=True)
        say(f"{args.algo} on {self.learner.device} in {self.learner.dtype}, from step {self.step}: {args}")
        self.writer = SummaryWriter(str(self.dir), purge_step=self.step + 1)
        self.learned = max(0, getattr(self.learner, "updates", self.step))  # SAC makes one update for each step
        self.progress = tqdm(total=args.total_timesteps, initial=self.learned, unit="step", smoothing=0, disable=None)
        self.started = self.step, time.monotonic()
        self.handlers = catch_signals()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None = None, *_: object) -> None:
        self.progress.close()
        try:
            if isinstance(error, Stopped | EnvError):
                self.save()
                resume = f"add --resume --run-dir {shlex.quote(str(self.dir))}"
                if isinstance(error, EnvError):
                    raise RunError(f"{error} The run is saved at step {self.step}. Mend that, and {resume}") from error
                say(f"Stopped at step {self.step}. To go on, {resume}")
                raise SystemExit(128 + STOP_SIGNALS[0])
        finally:
            STOP_SIGNALS.clear()
            for number, handler in self.handlers.items():
                signal.signal(number, handler)
            self.lock.close()
            self.writer.close()

    def require_finite(self, tensors: Iterable[Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            cure = "The last good checkpoint is kept. Start a new run, with a lower --learning-rate or smaller rewards."
            raise RunError(f"a loss or a weight is not finite at step {self.step}. {cure}")

    def save(self) -> None:
        self.require_finite(self.learner.parameters())
        checkpoint = {
            **self.header(),
            "state": {name: part.state_dict() for name, part in self.parts.items()},
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state() if self.learner.device.type == "cuda" else None,
        }
        save_tensors(self.dir / "checkpoint.pt", checkpoint)
        self.saved_at = time.monotonic()

    def save_if_due(self) -> None:
        if time.monotonic() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()

    def restore(self) -> None:
        checkpoint = read_checkpoint(self.dir)
        if missing := self.parts.keys() - checkpoint["state"].keys():
            raise RunError(f"{self.dir} cannot resume without its {min(missing)}. An exported agent has only weights.")
        self.step = self.first_step = checkpoint["global_step"]
        self.id, self.code = checkpoint.get("id", self.id), code_of(checkpoint)
        if self.code[-1] != code_name():
            say(f"warning: {SOURCE} is not the code that trained {self.dir}. The run and its new scores will say so.")
        for name, part in self.parts.items():
            load_state(part, checkpoint["state"][name])
        torch.set_rng_state(checkpoint["rng"])
        if self.learner.device.type == "cuda" and checkpoint["cuda_rng"] is not None:
            torch.cuda.set_rng_state(checkpoint["cuda_rng"])

    def identity(self) -> dict[str, Any]:
        args, weights = self.args, checksum_of(self.learner.agent)
        if self.step > self.first_step and self.code[-1] != code_name():
            self.code.append(code_name())
        names = {"script": SCRIPT, "algo": args.algo, "env_id": args.env_id, "seed": args.seed, "code": self.code}
        return {"format": FORMAT, **names, "global_step": self.step, "weights": weights, "args": asdict(args)}

    def header(self) -> dict[str, Any]:
        source = {"source": str(SOURCE), "source_checksum": SOURCE_CHECKSUM}
        return {**self.identity(), **source, "spaces": self.spaces, "id": self.id}

    def advance(self, learned: int, doing: str = "") -> None:
        """Counts the steps that have been learned from. A file gets a line at doubling intervals, up to an hour."""
        self.progress.update(learned - self.progress.n)
        seconds = time.monotonic() - self.started[1]
        if self.progress.disable and (doing or learned > self.learned) and seconds >= self.next_line:
            self.next_line = seconds + min(max(seconds, 10), 3600)
            meter = tqdm.format_meter(learned, self.args.total_timesteps, seconds, 0, unit="step", initial=self.learned)
            score = f"return {np.mean(self.recent_returns):.2f}" if self.recent_returns else ""
            say(" ".join(filter(None, [meter, score, doing])))

    def log_returns(self, returns: list[float]) -> None:
        if returns:
            self.recent_returns.extend(returns)
            self.writer.add_scalar("charts/episodic_return", np.mean(returns), self.step)
            self.progress.set_postfix_str(f"return {np.mean(self.recent_returns):.2f}", refresh=False)

    def log_losses(self, logs: Losses) -> None:
        self.require_finite(logs.values())
        held = *self.learner.optimizers.values(), *vars(self.learner).values()  # a subclass may have its own optimiser
        if idle := self.learner.reached.difference(*(x.state for x in held if isinstance(x, torch.optim.Optimizer))):
            cure = "Give it with add_player to a player whose loss it is in, or freeze it with requires_grad_(False)."
            raise RunError(f"a term depends on {name_of(self.learner, idle)}, which no player trains. {cure}")
        for name, value in logs.items():
            self.writer.add_scalar(f"losses/{name}", value.item(), self.step)
        step, start = self.started
        self.writer.add_scalar("charts/SPS", (self.step - step) / (time.monotonic() - start), self.step)

    def logged_records(self) -> list[dict[str, Any]]:
        """The tests at this step in evaluations.jsonl."""
        path, start = self.dir / "evaluations.jsonl", b'{"step": %d,' % self.step
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [json.loads(line) for line in lines if line.startswith(start) and line.endswith(b"}")]

    def evaluate(self, episodes: int, skip: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
        """Tests the agent on every suite, and adds the records to evaluations.jsonl."""
        args, agent, header = self.args, self.learner.agent, self.header()
        if args.keep_weights and not skip:  # a test that has begun has its weights already
            folder = self.dir / f"weights/{self.step}"
            folder.mkdir(parents=True, exist_ok=True)
            save_tensors(folder / "checkpoint.pt", header | {"state": {"agent": agent.state_dict()}})
        records = {}
        for suite in (suite for suite in args.eval_suites if suite not in skip):
            name = re.sub(r"[^\w.-]", "_", f"{suite}-{self.step}.mp4")
            video = self.dir / "videos" / name if args.capture_video else None
            seed = derive_seed(args.seed, suite, self.step)
            record = records[suite] = evaluate(agent, args, suite, episodes, seed, video)
            if header["code"][-1] != code_name():
                record["other_code"] = code_name()
            log_record(self.dir, {"step": self.step, "weights": header["weights"], **record})
            tag, label = (f"{suite}_stand-in", f"{suite} (stand-in)") if record["stand_in"] else (suite, suite)
            self.writer.add_scalar(f"eval/{tag}", np.mean(record["returns"]), self.step)
            say(f"Step {self.step}, {label}: return {np.mean(record['returns']):.2f} over {episodes} episodes")
        return records

    def evaluate_if_due(self, stride: int = 1) -> None:
        """A periodic test, or what a stop has left of it. It saves first, so that a crash leaves no stale score."""
        every = self.args.eval_every
        if every and self.step % every < stride and 0 < self.step < self.args.total_timesteps:
            self.save()
            self.evaluate(min(10, self.args.eval_episodes), skip=[record["suite"] for record in self.logged_records()])

    def finish(self, simulator_steps: int, training_data: dict[str, Any] | None = None) -> None:
        """The last checkpoint, the final evaluation and results.json, which keeps every score of these weights."""
        self.save()
        self.evaluate(self.args.eval_episodes)
        installed = {package.name: package.version for package in importlib.metadata.distributions()}
        results = {
            **self.identity(),
            "simulator_steps": simulator_steps,
            "device": f"{self.learner.device}, {self.learner.dtype}",
            "versions": {name: installed[name] for name in PACKAGES if name in installed},
            **{"data": {"training": training_data, "eval": {}}, "eval": {}, "successes": {}},
        }
        path, weights = self.dir / "results.json", results["weights"]
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # absent or damaged
            old = json.loads(path.read_bytes())
            same = old["global_step"] == self.step and old.get("weights", weights) == weights
            kept = ("random", "idle", "cost", "data", "eval", "successes") if same else ("random", "idle")
            results |= {key: old[key] for key in kept if key in old}
        for record in self.logged_records():
            if record.get("weights") == weights:
                add_record(results, record)
        write_atomically(path, json.dumps(results).encode() + b"\n")


# ---------------------------------------- The machine ----------------------------------------


def device_and_dtype(args: Args) -> tuple[torch.device, torch.dtype]:
    if args.cuda and torch.cuda.is_available():
        device, has_bfloat16 = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device, has_bfloat16 = "cpu", torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.device(device), torch.bfloat16 if args.amp and has_bfloat16 else torch.float32


def prepare_machine(args: Args) -> None:
    """Sets torch's switches, and names what would make this machine fail or crawl."""
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.benchmark = not args.torch_deterministic
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = args.amp
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to denormals, which slow a CPU
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")  # NumPy notices that
    cuda = device_and_dtype(args)[0].type == "cuda"
    libc = ctypes.CDLL(None)
    if not cuda and hasattr(libc, "mallopt"):  # keep freed memory, or each large tensor pays for its page faults again
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
    built_for = torch.version.cuda
    # device_count asks the driver's NVML, which answers even when the driver is too old for this build.
    if args.cuda and not cuda and (torch.cuda.device_count() if built_for else glob.glob("/dev/nvidia[0-9]*")):
        cause = f"needs a driver for CUDA {built_for}. Update the driver, or" if built_for else "has no CUDA:"
        say(f"warning: training on the CPU beside a GPU. This torch {cause} install one for the CUDA of nvidia-smi.")
    compilers = [os.environ.get("CC", "gcc"), "clang"] if cuda else [os.environ.get("CXX", "g++")]
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if args.compile and not (has_headers and any(map(shutil.which, compilers))):
        cure = "Install them (on Debian: g++ python3-dev), or add --no-compile."
        raise RunError(f"torch.compile needs {compilers[0]} and Python's headers. {cure}")


def renderer() -> str:
    """What this thread has last drawn with, if a simulator has loaded OpenGL."""
    if "OpenGL" in sys.modules:
        with contextlib.suppress(Exception):  # there may be no context
            from OpenGL import GL

            return GL.glGetString(GL.GL_RENDERER).decode()
    return ""


def as_one_graph(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`function` and the backward passes in it as one compiled graph, captured on CUDA."""
    torch._dynamo.config.trace_autograd_ops = True
    torch._dynamo.config.recompile_limit = 64
    mode = "reduce-overhead" if device.type == "cuda" else None
    graph = torch.compile(function, fullgraph=True, dynamic=False, mode=mode)

    def replay(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # the last call's outputs may now be overwritten
        return graph(*inputs)

    return replay


def seed_globals(seed: int) -> None:
    """Only an environment of your own may draw from these two streams."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def own_random_stream(seed: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch.manual_seed(seed)
        seed_globals(int(seed))
        yield


def memory_of(device: torch.device, root: Path = Path("/")) -> int:
    """The least of the machine's memory, what ulimit leaves, and the limits that Slurm or a container has set."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError):  # only Linux has these files
        for entry in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = entry.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1 or 2
            for folder in Path(group), *Path(group).parents:  # each ancestor's limit holds too
                path = root / f"sys/fs/cgroup/{controllers}{folder}/{name}"
                if path.is_file() and path.read_text().strip().isdigit():
                    limits.append(int(path.read_text()))
        used = (root / "proc/self/statm").read_text().split()
        for kind, pages in (resource.RLIMIT_AS, used[0]), (resource.RLIMIT_DATA, used[5]):
            if (limit := resource.getrlimit(kind)[0]) > 0:
                limits.append(limit - page * int(pages))
    return min(limits)


def check_memory(needed: float, device: torch.device, cure: str, what: str = "the frames") -> None:
    if needed > (memory := memory_of(device)):
        raise RunError(f"{what} need {needed / 1e9:.1f} GB, but the {device} offers {memory / 1e9:.1f} GB: {cure}.")


# ---------------------------------------- Settings ----------------------------------------


PACKAGES = ("torch", "numpy", "gymnasium", "procgen", "envpool")
# What --resume may change: nothing that alters what is learned.
RESUMABLE = (
    *("total_timesteps", "run_dir", "resume", "checkpoint_seconds", "cuda", "compile", "torch_deterministic"),
    *("eval_suites", "eval_every", "eval_episodes", "eval_max_steps", "capture_video", "keep_weights", "track"),
    *("wandb_project_name", "wandb_entity"),
)


def check_args(args: Args) -> None:
    check_common_args(args, args.env_id not in GAMES)
    positive = "num_envs", "num_steps", "num_minibatches", "update_epochs", "chunk_size", "max_grad_norm"
    unsigned = "num_levels", "clip_coef", "ent_coef", "vf_coef"
    check_ranges(args, (*positive, "encoder_width"), fractions=("reward_gamma", "gae_lambda"), unsigned=unsigned)
    if args.num_levels > 2**24:
        raise RunError(
            f"--num-levels must be at most {2**24}, which leaves the other levels for testing, or 0 for all."
        )
    if (batch_size := args.num_envs * args.num_steps) == 1:
        raise RunError("a minibatch of one sample cannot normalise its advantage: raise --num-envs or --num-steps.")
    if batch_size % args.num_minibatches:
        raise RunError(
            f"--num-minibatches {args.num_minibatches} does not divide the batch of {batch_size} steps"
            " (--num-envs times --num-steps). Change one of the three."
        )


def check_sizes(args: Args, obs_shape: Sequence[int]) -> None:
    """Refuses what cannot fit, before any of it is made. A weight has a gradient and two moments of Adam."""
    (device, dtype), (height, width, channels) = device_and_dtype(args), obs_shape
    batch_size, pixels = args.num_envs * args.num_steps, height * width
    needed = 16 * args.encoder_width * (128 * pixels + 100_000 * args.encoder_width)
    check_memory(needed, device, "lower --image-size or --encoder-width", "the networks")
    needed += batch_size * pixels * channels
    check_memory(needed, device, "lower --num-envs, --num-steps, --image-size or --frame-stack")
    at_once = min(batch_size // args.num_minibatches, args.chunk_size if device.type == "cpu" else batch_size)
    acting, learning = 24 * args.encoder_width + channels, 50 * args.encoder_width + channels
    needed += dtype.itemsize * pixels * max(acting * args.num_envs, learning * at_once)
    check_memory(needed, device, "lower --num-envs or --image-size, or raise --num-minibatches", "frames and features")
    check_memory(20_000 * args.num_envs, torch.device("cpu"), "lower --num-envs", "the environments")


# ---------------------------------------- Command line ----------------------------------------


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(name: str, choices: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(choices), 1))


def with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> Args:
    """`given` over `defaults` over `Args`. But a default of `Args` that was edited away from `STOCK` wins."""
    plain = {each.name: each.default for each in fields(Args)}
    if plain["compile"] is MISSING and not given.get("cuda", plain["cuda"]):  # its default follows the device
        defaults = defaults | {"compile": False}
    return Args(**{name: x for name, x in defaults.items() if plain[name] == STOCK.get(name, plain[name])} | given)


def check_ranges(
    args: Args, positive: Sequence[str], fractions: Sequence[str], unsigned: Sequence[str] | None = None
) -> None:
    """With `unsigned`, a field that no list names, such as one added to a copy, may be negative."""
    for name, value in asdict(args).items():
        signed = unsigned is not None and name not in (*positive, *fractions, *unsigned)
        if isinstance(value, int | float) and not signed and not 0 <= value < 2**63:
            raise RunError(f"{flag(name)} must be finite and not negative, but it is {value}.")
        if name in positive and value == 0:
            raise RunError(f"{flag(name)} must be above 0.")
        if name in fractions and value > 1:
            raise RunError(f"{flag(name)} must be at most 1, but it is {value}.")


def check_common_args(args: Args, is_gym: bool) -> None:
    counts = "total_timesteps", "learning_rate", "eval_episodes", "eval_max_steps", "frame_stack"
    check_ranges(args, counts, ("gamma",), unsigned=("seed", "image_size", "eval_every", "checkpoint_seconds"))
    try:
        kwargs = {**json.loads(args.env_kwargs)}
    except (ValueError, TypeError):
        raise RunError(f"""--env-kwargs must be a JSON object, like '{{"g": 9.8}}', not {args.env_kwargs}""") from None
    if (kwargs or args.from_pixels or args.obs_key) and not is_gym:
        raise RunError("--from-pixels, --obs-key and --env-kwargs need a Gymnasium id as --env-id.")
    try:
        json.dumps(asdict(args))
    except TypeError as error:
        raise RunError(f"a run stores its settings, so Args can hold only numbers, text and tuples: {error}.") from None


def parse_args(argv: Sequence[str]) -> Args:
    """The flags that were typed, over the paper's settings or, with --resume, over the run's own."""
    parsed = asdict(tyro.cli(Args, args=argv))
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    typed |= {name.removeprefix("no_") for name in typed - parsed.keys()}
    given = {name: value for name, value in parsed.items() if name in typed}
    given |= {name: os.path.abspath(os.path.expanduser(v)) for name, v in given.items() if name.endswith("_dir") and v}
    if parsed["resume"]:
        checkpoint = read_checkpoint(given.setdefault("run_dir", "."))
        stored = asdict(Args(**checkpoint["args"]))
        del stored["compile"]  # it follows this machine, not the first
        args = with_defaults(stored | given, {})
        args.env_id = canonical_env_id(args.env_id)
        check_args(args)
        for name in given:
            if name not in RESUMABLE and getattr(args, name) != stored[name]:
                raise RunError(f"--resume keeps the run's settings, and its {flag(name)} is {stored[name]}.")
        if args.total_timesteps < min(checkpoint["global_step"], stored["total_timesteps"]):
            raise RunError(f"the run is at step {checkpoint['global_step']}: --total-timesteps can only extend it.")
    else:
        args = make_args(**given)
    if args.track and not importlib.util.find_spec("wandb"):
        raise RunError("--track needs Weights & Biases: pip install wandb")
    name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}")
    args.run_dir = args.run_dir or f"runs/{name}"
    return args


def main(argv: Sequence[str] | None = None) -> None:
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv)
        prepare_machine(args)
        train(args)
    except (RunError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. The last checkpoint, if any, is whole.", file=sys.stderr)
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search(r"can't allocate|out of memory|bad_alloc", str(error)):
            raise
        sys.exit(f"error: out of memory: {textwrap.shorten(repr(error), 200)}. Use smaller batches or networks.")


if __name__ == "__main__":
    main()
