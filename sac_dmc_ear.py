# /// script
# requires-python = ">=3.10,<3.13"
# dependencies = [
#   "torch>=2.11,<3", "numpy>=1.26,<3", "gymnasium>=1.4,<2", "tyro>=1.0.17,<2", "tensorboard>=2.22,<3",
#   "tqdm>=4.70,<5", "imageio[pyav]>=2.38,<3", "opencv-python-headless>=4.11,<6",
#   "dm_control>=1.0.28,<1.1", "distracting_control==0.1.1rc3",
# ]
# ///
"""EAR on SAC, for DeepMind Control or any Gymnasium environment with images and continuous actions.

A small block splits the encoder's features into an environment-agnostic part (EAF), on which the
agent acts, and an environment-specific rest (ESF). Two augmentations play two environments. The
parts must be unrelated, swapping the ESF must swap the augmentation, and the next EAF must follow
from this one and the action. It is tested on the DMControl Generalization Benchmark.

Choi, Lee, Jeong and Min, "Environment Agnostic Representation for Visual Reinforcement learning", ICCV 2023.

    python sac_dmc_ear.py --env-id walker-walk

The sections to read: Args, Networks, EAR's equations, SAC's equations, Players, SAC, EAR, Replay, Training.
Below the line of = signs: defaults, our recipe, speed, environments, evaluation, checkpoints and the command line.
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
import itertools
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
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from multiprocessing.pool import ThreadPool
from operator import itemgetter
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, NamedTuple

import cv2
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

SCRIPT = "sac_dmc_ear"
RELEASES = (4027842326, 3509549514)  # checksums that tell our code from an edited copy
Losses = dict[str, Tensor]
Gradients = dict[str, Sequence[Tensor]]
Looks = Literal["none", "jitter", "overlay", "jitter_overlay", "paste", "jitter_paste", "conv", "conv_overlay"]
StrongAug = Literal[Looks, "rotate", "shift", "rotate_shift"]


@dataclass
class Args:
    """Train EAR on SAC. Where the paper gives no value, the default is that of the authors' release, or of PAD."""

    algo: ClassVar[str] = "ear"

    env_id: str = "walker-walk"
    """a DeepMind Control task, or a Gymnasium id with images and continuous actions"""
    exp_name: str = "ear"
    """the name of this experiment"""
    seed: int = 1
    """the seed of every random stream"""
    total_timesteps: int = 500_000
    """agent steps to train for"""
    preset: Literal["sar", "ear"] = "ear"
    """whose network, frames and replay buffer to use"""

    # EAR
    sep_coef: float = 0.01
    """α, the weight of the separation loss"""
    recon_coef: float = 1.0
    """β, the weight of the reconstruction loss"""
    ess_coef: float = 0.2
    """γ, the weight of the state-shift loss"""
    ess_on: Literal["eaf", "base", "esf"] = "eaf"
    """the features that the state shift applies to (Table 6)"""
    inverse_coef: float = 1.0
    """the weight of the authors' inverse-dynamics loss; 0 under `--variant paper`, or when α, β and γ are all 0"""
    variant: Literal["code", "paper"] = field(default="code", kw_only=True)
    """have that loss and Eq. 3 as the authors' release does, or the equations as printed, whose features collapse"""
    aug_strength: float = 1.0
    """scales the number of random boxes and the spread of the colour jitter; 0 for neither"""
    target_aug_share: float = 0.2
    """the share of that strength that the momentum encoder sees"""
    factorize: bool = True
    """use the factorization block; without it the EAF is the whole feature"""
    dropout: float = 0.5
    """the dropout rate in the factorization block"""

    # Beyond the paper, and off by default
    recipe: bool = field(default=False, kw_only=True)
    """our own method in place of EAR: plain SAC, and a student that imitates it; this sets the defaults in `RECIPE`"""
    residual_block: bool = field(default=False, kw_only=True)
    """add the block's output to its input, so that the EAF starts as the whole feature and the ESF near 0"""
    consistency_coef: float = field(default=0.0, kw_only=True)
    """the weight of one more squared distance between the EAFs of two views"""
    strong_augs: tuple[StrongAug, ...] = field(default=(), kw_only=True)
    """train a student, which acts in tests, to imitate the agent under these augmentations; they share each batch"""
    student_learning_rate: float = field(default=5e-4, kw_only=True)
    """the student's learning rate"""

    # SAC
    num_convs: int = 11
    """convolutions in the encoder; set by the preset"""
    feature_dim: int = 100
    """the size of the actor's and the critic's projection; set by the preset"""
    augmentation: Literal["none", "crop", "shift"] = "crop"
    """crop 84 pixels of 100, or shift by up to 4 in 84, in each update; set by the preset"""
    buffer_size: int = 500_000
    """frames in the replay buffer, one for each step and each reset; set by the preset"""
    num_filters: int = 32
    """channels of each convolution"""
    hidden_dim: int = 1024
    """units in each hidden layer of the actor and the critic"""
    batch_size: int = 128
    """transitions in an update"""
    learning_starts: int = 1000
    """random steps at the start; as many updates follow, then one for each step"""
    learning_rate: float = 1e-3
    """the learning rate of the networks"""
    alpha_learning_rate: float = 1e-4
    """the learning rate of the temperature"""
    init_alpha: float = 0.1
    """the first temperature"""
    gamma: float = 0.99
    """the discount"""
    tau: float = 0.01
    """the rate at which the target's Q heads follow"""
    encoder_tau: float = 0.05
    """the rate at which the target's encoder and projection follow"""
    policy_frequency: int = 2
    """critic updates for each update of the actor and the temperature"""
    target_network_frequency: int = 2
    """critic updates for each update of the target"""

    # The environment and evaluation
    image_size: int = 84
    """the side of the network's input; crops are cut from frames 100/84 as large"""
    frame_stack: int = 3
    """frames in an observation"""
    action_repeat: int = 4
    """control steps for each agent step; by default 8 on cartpole, 2 on finger and 1 on a Gymnasium id"""
    episode_length: int = 1000
    """control steps in an episode; 0, the default on a Gymnasium id, keeps its own limit"""
    min_reward: float = field(default=0.0, kw_only=True)
    """a control step that earns less ends the episode, as a failure; the papers' tasks have 0, and never fail"""
    fast_render: bool = False
    """render without shadows and reflections, which changes the picture"""
    data_dir: str = ""
    """a folder with any of DAVIS/, video_easy/, video_hard/, places/ and colors/; a stand-in replaces the others"""
    eval_suites: tuple[str, ...] = ("clean", "color_hard", "video_easy")
    """`clean`, `color_easy`, `color_hard`, `video_easy`, `video_hard` or Gymnasium ids"""
    eval_every: int = 25_000
    """steps between tests of up to 10 episodes during training; 0 for none"""
    eval_episodes: int = 100
    """episodes per suite at the end"""
    eval_envs: int = field(default=10, kw_only=True)
    """test episodes that are played side by side"""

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
    overlap: bool = field(default=False, kw_only=True)
    """step and render on another thread during each update, with a policy that is one update old"""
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

    def __post_init__(self) -> None:
        if self.strong_augs:
            self.algo = "recipe"  # type: ignore[misc]


# ---------------------------------------- Networks ----------------------------------------


def initialize(layer: nn.Module) -> None:
    """Orthogonal weights. A convolution has them at its centre, which lets 11 layers learn."""
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.zeros_(layer.get_parameter("bias"))
    if isinstance(layer, nn.Linear):
        nn.init.orthogonal_(layer.weight)
    if isinstance(layer, nn.Conv2d):
        nn.init.orthogonal_(nn.init.zeros_(layer.weight).data[:, :, 1, 1], 2**0.5)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers).apply(initialize)


class Encoder(nn.Module):
    """Unpadded convolutions, cut after 2 of 3 or 8 of 11, where a method can branch off."""

    def __init__(self, args: Args, channels: int) -> None:
        super().__init__()
        filters = args.num_filters
        layers: list[nn.Module] = [nn.Conv2d(channels, filters, 3, stride=2), nn.ReLU(inplace=True)]
        for _ in range(args.num_convs - 1):
            layers += nn.Conv2d(filters, filters, 3), nn.ReLU(inplace=True)
        cut = 2 * round(0.7 * args.num_convs)
        self.early = Mixed(*layers[:cut]).apply(initialize)
        self.late = Mixed(*layers[cut:]).apply(initialize)

    def forward(self, obs: Tensor) -> Tensor:
        return self.late(self.early(obs))  # (B, 9, 84, 84) in [0, 1] -> (B, 32, 37, 37) after 3 layers


def map_side(args: Args) -> int:
    """The side of the encoder's output."""
    return (args.image_size - 1) // 2 - 2 * (args.num_convs - 1)


class Projection(nn.Module):
    """From the encoder's output, which has `shape` for one sample, to a short code."""

    def __init__(self, args: Args, shape: Sequence[int] = ()) -> None:
        super().__init__()
        linear = nn.Linear(math.prod(shape or (args.num_filters, map_side(args), map_side(args))), args.feature_dim)
        self.linear = Mixed(Flatten(), linear).apply(initialize)
        self.norm = nn.LayerNorm(args.feature_dim)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(self.linear(features).float()).tanh()  # the code, (B, feature_dim)


class Policy(NamedTuple):
    """A Gaussian whose samples tanh squashes into actions."""

    mean: Tensor  # (B, A)
    log_std: Tensor

    def sample(self) -> tuple[Tensor, Tensor]:
        """A reparameterised action and its log-probability."""
        noise = torch.randn_like(self.mean)
        u = self.mean + noise * self.log_std.exp()
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh² u), without overflow
        return u.tanh(), (-0.5 * (noise**2 + math.log(2 * math.pi)) - self.log_std - log_slope).sum(1)


class Actor(nn.Module):
    def __init__(self, args: Args, action_dim: int, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.project = Projection(args, shape)
        self.head = mlp(args.feature_dim, args.hidden_dim, 2 * action_dim)

    def forward(self, features: Tensor) -> Policy:
        mean, spread = self.head(self.project(features)).chunk(2, dim=1)
        return Policy(mean, 6 * spread.tanh() - 4)  # log σ in [-10, 2]


class Critic(nn.Module):
    def __init__(self, args: Args, action_dim: int, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.project = Projection(args, shape)
        self.heads = nn.ModuleList(mlp(args.feature_dim + action_dim, args.hidden_dim, 1) for _ in range(2))

    def forward(self, code: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([code, action], dim=1)
        return torch.stack([head(inputs).squeeze(1) for head in self.heads])  # (2, B)


class Agent(nn.Module):
    """All that acting needs: the encoder and the actor."""

    encoder_class = Encoder
    batched = True  # a test may give it the frames of several episodes at once

    def __init__(self, args: Args, obs_shape: Sequence[int], action_dim: int) -> None:
        super().__init__()
        self.args = args
        self.encoder = self.encoder_class(args, obs_shape[0])
        self.feature_shape = output_shape(self.encoder, (obs_shape[0], args.image_size, args.image_size))
        self.actor = Actor(args, action_dim, self.feature_shape)

    def see(self, frames: Tensor) -> Tensor:
        """The network's input for acting: the centre of each uint8 stack."""
        start = (frames.shape[-1] - self.args.image_size) // 2
        centre = slice(start, start + self.args.image_size)
        return to_input(frames[..., centre, centre], torch.float32)

    @torch.no_grad()
    def act(self, frames: np.ndarray, explore: bool = False) -> np.ndarray:
        """The mean action, or a sampled one, in [-1, 1] for each uint8 stack of a (B, 9, H, W) array."""
        self.eval()
        obs = self.see(torch.as_tensor(frames, device=next(self.parameters()).device))
        policy = self.actor(self.encoder(obs))
        action = policy.sample()[0] if explore else policy.mean.tanh()
        return action.cpu().numpy()


# ---------------------------------------- EAR's equations ----------------------------------------
#
#   Paper            Here                        Paper               Here
#   A₁, A₂           EAR.views                   P^q, P^t            critic.project, target_critic.project
#   E^base, E^fac    encoder.base, encoder.fac   Q^q                 predictor
#   f, f^EAF, f^ESF  base, eaf, esf              α, β, γ of Eq. 6    sep_coef, recon_coef, ess_coef
#
# In the code, `alpha` and `gamma` are SAC's temperature and discount.


def environment(frames: Tensor, first: Callable[..., Tensor], second: Callable[..., Tensor], strength: float) -> Tensor:
    """A₁ or A₂: one augmentation on half of the batch and the other on the rest, alike for o_t and o_t+1."""
    half = len(frames) // 2
    return torch.cat([first(frames[:half], strength), second(frames[half:], strength)]) if strength else frames


class FactorizingEncoder(Encoder):
    """E^base, then E^fac. Its output is the EAF, which is all that the actor and the critic see."""

    def __init__(self, args: Args, channels: int) -> None:
        super().__init__(args, channels)
        wide = output_shape(nn.Sequential(self.early, self.late), (channels, args.image_size, args.image_size))[0]
        narrow = math.ceil(wide / 2)
        layers: list[nn.Module] = []
        if args.factorize:
            for inputs in wide, narrow:
                layers += nn.Conv2d(inputs, narrow, 3, padding=1), nn.BatchNorm2d(narrow)
                layers += nn.ReLU(inplace=True), Dropout(args.dropout)
            layers += nn.Conv2d(narrow, wide, 3, padding=1), nn.BatchNorm2d(wide)  # no ReLU: the EAF is signed
        block = Bypassed if args.residual_block else Mixed
        self.fac = block(*layers).apply(initialize)

    def base(self, obs: Tensor) -> Tensor:
        return super().forward(obs)

    def forward(self, obs: Tensor) -> Tensor:
        return self.fac(self.base(obs))

    def factorize(self, obs: Tensor) -> dict[str, Tensor]:
        """Eq. 1: the ESF is what the EAF leaves. Each map is (B, 32, 21, 21)."""
        base = self.base(obs)
        eaf = self.fac(base)
        return {"base": base, "eaf": eaf, "esf": base - eaf}


class FactorizingAgent(Agent):
    encoder_class = FactorizingEncoder
    encoder: FactorizingEncoder


def separation_loss(eaf: Tensor, esf: Tensor) -> Tensor:
    """Eq. 2: the two parts, pooled over space, should be orthogonal."""
    return F.cosine_similarity(eaf.sum((2, 3)).float(), esf.sum((2, 3)).float()).abs().mean()


def reconstruction_loss(eaf: Tensor, esf: Tensor, opposite: Tensor) -> Tensor:
    """Eq. 3: one step's content in the other step's environment is that step's opposite view."""
    eaf_t, eaf_next = halves(eaf)  # of A₁(o_t) and A₂(o_t+1)
    esf_t, esf_next = halves(esf)
    f_t, f_next = halves(opposite)  # of A₂(o_t) and A₁(o_t+1)
    return F.mse_loss((eaf_t + esf_next).float(), f_t.float()) + F.mse_loss((eaf_next + esf_t).float(), f_next.float())


def released_reconstruction_loss(eaf: Tensor, esf: Tensor, opposite_eaf: Tensor) -> Tensor:
    """Eq. 3 as the authors' release computes it: the opposite views' EAF takes the place of their whole feature."""
    pull = F.mse_loss(opposite_eaf.float(), eaf.float()) + F.mse_loss(opposite_eaf.float(), esf.float())
    return reconstruction_loss(eaf, esf, opposite_eaf) + 0.2 * pull


class ActionConditionedPredictor(nn.Module):
    """Eq. 4: the next feature map, from this one and the action, which is tiled as channels."""

    def __init__(self, channels: int, action_dim: int) -> None:
        super().__init__()
        self.net = Mixed(
            nn.Conv2d(channels + action_dim, 3 * channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.BatchNorm2d(3 * channels),
            nn.Conv2d(3 * channels, channels, 3, padding=1),
        )

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        tiled = action.to(features.dtype)[:, None, None].repeat(1, *features.shape[2:], 1)  # (B, H, W, A)
        joined = torch.cat([features.permute(0, 2, 3, 1), tiled], dim=3)  # along the channels, which stay last
        return self.net(joined.permute(0, 3, 1, 2))


def state_shift_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Eq. 5: the predicted code of the next EAF should point where the momentum encoder's does."""
    return -F.cosine_similarity(prediction, target).mean()


# ---------------------------------------- SAC's equations ----------------------------------------


def actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """Eq. 4 of SAR: the negative soft value of the policy's own actions."""
    return -soft_value(q, log_prob, alpha).mean()


def soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """Eq. 5 of SAR: Q - α log π, with the lower of the two heads."""
    return q.amin(0) - alpha * log_prob


def critic_loss(q: Tensor, target: Tensor) -> Tensor:
    """Eq. 6 of SAR: the squared Bellman error, summed over the two heads."""
    return ((q - target) ** 2).mean(1).sum()


def alpha_loss(alpha: Tensor, log_prob: Tensor, action_dim: int) -> Tensor:
    """Raises the temperature while the entropy is below -1 for each action dimension."""
    return alpha * (action_dim - log_prob.detach()).mean()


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


# ---------------------------------------- SAC ----------------------------------------


class Batch(NamedTuple):
    frames: Tensor  # (B, stack + 1, 3, H, W), uint8: an observation and the next share all but one
    action: Tensor
    reward: Tensor
    terminated: Tensor  # a time limit is not a terminal state

    @property
    def obs(self) -> Tensor:
        return self.frames[:, :-1].flatten(1, 2)  # (B, 9, H, W)

    @property
    def next_obs(self) -> Tensor:
        return self.frames[:, 1:].flatten(1, 2)


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """One step of an exponential moving average."""
    torch._foreach_lerp_(list[Tensor](target.parameters()), list[Tensor](source.parameters()), tau)


class SAC(Learner):
    """Soft actor-critic from pixels. The encoder is the critic's, so the actor's loss leaves it alone."""

    agent_class = Agent

    def __init__(self, args: Args, obs_shape: Sequence[int], action_dim: int) -> None:
        super().__init__(args)
        self.agent = self.agent_class(args, obs_shape, action_dim)
        self.critic = Critic(args, action_dim, self.agent.feature_shape)
        self.target_encoder = copy.deepcopy(self.agent.encoder).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.init_alpha)))
        self.add_player("critic", [*self.agent.encoder.parameters(), *self.critic.parameters()], args.learning_rate)
        self.add_player("actor", self.agent.actor.parameters(), args.learning_rate)
        self.add_player("alpha", [self.log_alpha], args.alpha_learning_rate, betas=(0.5, 0.999))
        self.updates = 0
        self.random_steps = args.learning_starts

    def get_extra_state(self) -> int:
        return self.updates

    def set_extra_state(self, state: int) -> None:
        self.updates = state

    def load_data(self) -> dict[str, Any] | None:
        """Loads the images that a method trains with, if any, and describes them."""
        return None

    def pixels(self, frames: Tensor) -> Tensor:
        return to_input(augment(frames, self.args.augmentation, self.args.image_size), self.dtype)

    @torch.no_grad()
    def target_code(self, obs: Tensor) -> Tensor:
        return self.target_critic.project(self.target_encoder(obs))

    @torch.no_grad()
    def soft_target(self, batch: Batch, next_features: Tensor, next_code: Tensor) -> Tensor:
        """r + γ V(s'), where the actor picks the next action and the target critic values it."""
        action, log_prob = self.agent.actor(next_features).sample()
        value = soft_value(self.target_critic(next_code, action), log_prob, self.log_alpha.exp())
        return batch.reward + self.args.gamma * (1 - batch.terminated) * value

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_obs = self.pixels(batch.next_obs)
        return self.soft_target(batch, self.agent.encoder(next_obs), self.target_code(next_obs))

    def sac_losses(self, q: Tensor, target: Tensor, code: Tensor, policy: Policy | None) -> tuple[Losses, Losses]:
        """The critic's loss and, given a policy, the actor's and the temperature's."""
        losses = {"critic": critic_loss(q, target)}
        logs = {"qf_loss": losses["critic"], "qf_values": q.mean()}
        if policy is not None:
            action, log_prob = policy.sample()
            alpha = self.log_alpha.exp()
            losses["actor"] = actor_loss(self.critic(code, action), log_prob, alpha)
            losses["alpha"] = alpha_loss(alpha, log_prob, action.shape[1])
            logs |= {"alpha": alpha, "actor_loss": losses["actor"], "alpha_loss": losses["alpha"]}
        return losses, logs

    def losses_on(self, features: Tensor, action: Tensor, target: Tensor, train_actor: bool) -> tuple[Losses, Losses]:
        code = self.critic.project(features)
        policy = self.agent.actor(features) if train_actor else None
        return self.sac_losses(self.critic(code, action), target, code, policy)

    def losses(self, batch: Batch, train_actor: bool) -> tuple[Losses, Losses]:
        """Each player's loss, and the terms to log."""
        target = self.target(batch)
        return self.losses_on(self.agent.encoder(self.pixels(batch.obs)), batch.action, target, train_actor)

    def schedule(self, step: int) -> None:
        """Sets what changes with time, before an update. A compiled loss must not read the step itself."""

    def updates_due(self, step: int) -> int:
        return step if step >= self.random_steps else 0

    def update(self, replay: "Replay") -> Losses:
        args = self.args
        self.train()
        self.schedule(self.updates)  # there is one update for each step
        batch = replay.sample(args.batch_size)
        train_actor = self.updates % args.policy_frequency == 0
        logs = self.minimize(self.losses, batch, train_actor)
        if self.updates % args.target_network_frequency == 0:
            follow(self.target_encoder, self.agent.encoder, args.encoder_tau)
            follow(self.target_critic.project, self.critic.project, args.encoder_tau)
            follow(self.target_critic.heads, self.critic.heads, args.tau)
        self.updates += 1
        return logs

    def log(self, run: "Run", logs: Losses) -> None:
        if self.updates % (50 * self.args.policy_frequency) == 1:  # reading a loss waits for the device
            run.log_losses(logs)
        if self.updates % 250 == 0:
            self.log_spread(run, code_spread(self, run.parts["replay"]))

    def log_spread(self, run: "Run", spread: float) -> None:
        run.writer.add_scalar("charts/code_spread", spread, self.updates)


# ---------------------------------------- EAR ----------------------------------------


class EAR(SAC):
    """The critic's projection is P^q, so the target's, which follows it, is P^t."""

    agent_class = FactorizingAgent
    agent: FactorizingAgent
    target_encoder: FactorizingEncoder

    def __init__(self, args: Args, obs_shape: Sequence[int], action_dim: int) -> None:
        super().__init__(args, obs_shape, action_dim)
        self.acp = ActionConditionedPredictor(self.agent.feature_shape[0], action_dim)
        self.predictor = nn.Linear(args.feature_dim, args.feature_dim)  # Q^q
        heads = nn.ModuleList([self.acp, self.predictor] if args.ess_coef else [])
        if args.inverse_coef:
            self.inverse = mlp(2 * args.feature_dim, args.hidden_dim, action_dim)
            heads.append(self.inverse)
        self.add_player("critic", [*self.players["critic"], *heads.parameters()], args.learning_rate)

    def views(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[A₁(o_t); A₂(o_t+1)], its opposite [A₂(o_t); A₁(o_t+1)], and a weakly augmented o_t+1.

        All share one crop, because Eq. 3 and 4 compare feature maps position by position.
        """
        args = self.args
        cropped = augment(frames.flatten(1, 2), args.augmentation, args.image_size)
        frames = cropped.unflatten(1, frames.shape[1:3]).to(self.dtype) / 255  # (B, stack + 1, 3, 84, 84)
        t, t_next = slice(None, -1), slice(1, None)  # the frames of o_t and of o_t+1
        a1 = environment(frames, random_box, color_jitter, args.aug_strength)
        a2 = environment(frames, color_jitter, random_box, args.aug_strength)
        weak = environment(frames[:, t_next], color_jitter, random_box, args.aug_strength * args.target_aug_share)
        pair = torch.cat([a1[:, t], a2[:, t_next]])
        opposite = torch.cat([a2[:, t], a1[:, t_next]])
        return stacked(pair), stacked(opposite), stacked(weak)

    def control_losses(self, batch: Batch, eaf: Tensor, target: Tensor, train_actor: bool) -> tuple[Losses, Losses]:
        """SAC's own, on the EAF."""
        return self.losses_on(eaf, batch.action, target, train_actor)

    def losses(self, batch: Batch, train_actor: bool) -> tuple[Losses, Losses]:
        """Eq. 6 trains the critic's player: the encoder, the Q heads and every head of EAR's."""
        args, encoder, project = self.args, self.agent.encoder, self.critic.project
        if is_plain_sac(args):  # no augmentation and no term of EAR's, as in Table 5's first row
            target = self.target(batch)
            parts = encoder.factorize(self.pixels(batch.obs))
        else:
            pair, opposite, weak = self.views(batch.frames)
            parts = encoder.factorize(pair)  # Eq. 1, for both steps in one batch
            # The actor picks the next action from the strong view, and the momentum networks value it on the weak
            # one. They run in training mode, so dropout and the batch's statistics act on the targets too.
            with torch.no_grad():
                momentum = self.target_encoder.factorize(weak)
                next_code = self.target_critic.project(momentum["eaf"])
                target = self.soft_target(batch, parts["eaf"][len(weak) :], next_code)
        now = {name: first_rows(part, len(target)) for name, part in parts.items()}  # part[:B], of A₁(o_t)
        losses, logs = self.control_losses(batch, now["eaf"], target, train_actor)  # L_RL

        terms = {}
        if args.sep_coef:  # Eq. 2
            terms["separation"] = args.sep_coef, separation_loss(now["eaf"], now["esf"])
        if args.recon_coef or args.consistency_coef:
            other = encoder.base(opposite)
        if args.recon_coef:  # Eq. 3
            if args.variant == "paper":
                l_recon = reconstruction_loss(parts["eaf"], parts["esf"], other)
            else:
                l_recon = released_reconstruction_loss(parts["eaf"], parts["esf"], encoder.fac(other))
            terms["reconstruction"] = args.recon_coef, l_recon
        if args.ess_coef:  # Eq. 4 and 5. `ess_on` is "eaf", except in Table 6.
            prediction = self.predictor(project(self.acp(now[args.ess_on], batch.action)))
            goal = next_code if args.ess_on == "eaf" else self.target_critic.project(momentum[args.ess_on])
            terms["state_shift"] = args.ess_coef, state_shift_loss(prediction, goal)
        if args.inverse_coef:  # from the authors' release: the codes of both steps must give the action away
            guess = self.inverse(torch.cat(project(parts["eaf"]).chunk(2), dim=1))
            terms["inverse_dynamics"] = args.inverse_coef, F.mse_loss(guess, batch.action)
        if args.consistency_coef:  # beyond the paper
            terms["consistency"] = args.consistency_coef, F.mse_loss(parts["eaf"].float(), encoder.fac(other).float())
        for name, (weight, term) in terms.items():  # Eq. 6
            losses["critic"] = losses["critic"] + weight * term
            logs[name] = term
        return losses, logs | spreads(parts)

    def log_spread(self, run: "Run", spread: float) -> None:
        """Constant features satisfy Eq. 3 and 5. Without those terms, a code may vary little until rewards come."""
        super().log_spread(run, spread)
        if spread < 0.05 and self.updates >= 750 and (self.args.recon_coef or self.args.ess_coef):
            cure = "Start again with --variant code and its --inverse-coef 1, or lower --recon-coef."
            say_once(f"warning: the features have collapsed: they hardly vary with the frame. {cure}")


def make_learner(args: Args, obs_shape: Sequence[int], action_dim: int) -> SAC:
    learner = (Recipe if args.strong_augs else EAR)(args, obs_shape, action_dim)
    return learner.ready()


# ---------------------------------------- Replay ----------------------------------------


class Replay:
    """A ring of single uint8 frames, each with the action, reward and end of the step that led to it.

    Frames are numbered from the start of the run. They go to `folder` in segments as they come, so
    that a checkpoint has to write only the last segment.
    """

    def __init__(self, args: Args, spaces: tuple[Sequence[int], int], device: torch.device) -> None:
        (channels, height, width), action_dim = spaces
        self.stack = args.frame_stack
        self.device = device
        self.folder = Path(args.run_dir) / "replay"
        self.capacity = min(args.buffer_size, 2 * args.total_timesteps)
        self.segment = min(args.buffer_size, 1000)
        shape = self.capacity, channels // self.stack, height, width
        home = device if math.prod(shape) < 0.7 * memory_of(device) else torch.device("cpu")
        check_memory(math.prod(shape), home, "lower --buffer-size or --image-size")
        self.frames = torch.empty(shape, dtype=torch.uint8, device=home)
        self.steps = torch.zeros((self.capacity, action_dim + 2), device=home)
        self.ages = torch.zeros(self.capacity, dtype=torch.long)  # steps since the episode began
        self.count = self.oldest = self.oldest_saved = 0

    def add(
        self, obs: np.ndarray, action: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool, first: bool
    ) -> None:
        if first:
            self.append(obs, [0.0] * self.steps.shape[1], age=0)
        self.append(next_obs, [*action, reward, terminated], int(self.ages[(self.count - 1) % self.capacity]) + 1)

    def append(self, stack: np.ndarray, step: list[float], age: int) -> None:
        slot = self.count % self.capacity
        self.frames[slot] = torch.from_numpy(stack[-self.frames.shape[1] :])
        self.steps[slot] = torch.from_numpy(np.array(step, np.float32))
        self.ages[slot] = age
        self.count += 1
        self.oldest = max(self.oldest, self.count - self.capacity)
        if self.count % self.segment == 0:
            self.write_last_segment()

    def draw(self, count: int) -> Tensor:
        """The numbers of frames that end a transition whose earlier frames are all still here."""
        ends = torch.empty(0, dtype=torch.long)
        while len(ends) < count:
            drawn = torch.randint(self.oldest, self.count, (count,))
            age = self.ages[drawn % self.capacity]
            ends = torch.cat([ends, drawn[(age > 0) & (drawn - age.clamp(max=self.stack) >= self.oldest)]])
        return ends[:count]

    def read(self, column: Tensor, numbers: Tensor) -> Tensor:
        slots = (numbers % self.capacity).flatten().to(column.device, non_blocking=True)
        return column.index_select(0, slots).unflatten(0, numbers.shape).to(self.device, non_blocking=True)

    def frames_before(self, ends: Tensor, lags: Tensor) -> Tensor:
        """For each end, the frames `lags` steps earlier. An episode's first frame stands for those before it."""
        reach = self.ages[ends % self.capacity].minimum(ends - self.oldest)
        return self.read(self.frames, ends[:, None] - lags.minimum(reach[:, None]))

    def sample(self, count: int) -> Batch:
        ends = self.draw(count)
        steps = self.read(self.steps, ends)
        frames = self.frames_before(ends, torch.arange(self.stack, -1, -1))
        return Batch(frames, steps[:, :-2], steps[:, -2], steps[:, -1])

    def write_last_segment(self) -> None:
        index = (self.count - 1) // self.segment
        slots = torch.arange(index * self.segment, self.count) % self.capacity
        self.folder.mkdir(exist_ok=True)
        save_tensors(self.folder / f"{index}.pt", [part[slots].cpu() for part in (self.frames, self.steps, self.ages)])

    def state_dict(self) -> dict[str, int]:
        """Brings the folder up to date. It keeps what the checkpoint now on disk needs, too."""
        if self.count % self.segment:
            self.write_last_segment()
        for path in self.folder.glob("[0-9]*.pt"):
            if path.stem.isdigit() and int(path.stem) < self.oldest_saved // self.segment:
                path.unlink()
        self.oldest_saved = self.oldest
        return {"oldest": self.oldest, "count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.oldest = self.oldest_saved = state["oldest"]
        self.count = state["count"]
        for start in range(self.oldest // self.segment * self.segment, self.count, self.segment):
            path = self.folder / f"{start // self.segment}.pt"
            if not path.is_file():
                raise RunError(f"{path} is missing, and --resume needs the whole replay buffer. The agent still loads.")
            numbers = torch.arange(max(start, self.oldest), min(start + self.segment, self.count))
            for column, saved in zip((self.frames, self.steps, self.ages), load_tensors(path), strict=True):
                column[numbers % self.capacity] = saved[numbers - start].to(column.device)
        self.ages[~self.steps.isfinite().all(1).cpu()] = 0  # format 1 may hold a NaN reward, which is now never drawn


# ---------------------------------------- Training ----------------------------------------


def train(args: Args) -> None:
    torch.manual_seed(args.seed)
    seed_globals(args.seed)
    check_sizes(args)
    spaces = check_suites(args)
    learner = make_learner(args, *spaces)
    training_data = learner.load_data()
    replay = Replay(args, spaces, learner.device)
    say(f"The replay buffer takes {replay.frames.nbytes / 1e9:.2f} GB on the {replay.frames.device}.")

    with Run(args, learner, spaces, replay=replay) as run, closing(Collector(learner, replay, run)) as collector:
        while True:
            collector.look_ahead()
            for _ in due_updates(learner, run):
                learner.log(run, learner.update(replay))
            run.evaluate_if_due()
            if run.step >= args.total_timesteps:
                break
            collector.step()  # act, and add the transition to the buffer
        run.finish(run.step * collector.env.simulator_steps, training_data)


def due_updates(learner: SAC, run: "Run") -> Iterator[None]:
    """Usually one, and many when the random steps end. Between them, the run may stop or save."""
    for _ in range(learner.updates, learner.updates_due(run.step)):
        stop_if_asked()
        yield
        run.advance(max(0, learner.updates))
        run.save_if_due()


# ============================== The method ends here. The rest runs it, fast and safely. ==============================


# ---------------------------------------- Defaults ----------------------------------------


PRESETS: dict[str, dict[str, Any]] = {
    "sar": {"num_convs": 3, "feature_dim": 50, "augmentation": "none", "buffer_size": 100_000},
    "ear": {"num_convs": 11, "feature_dim": 100, "augmentation": "crop", "buffer_size": 500_000},
}
RECIPE: dict[str, Any] = {"strong_augs": ("none", "paste", "jitter_paste", "jitter_paste")}
RECIPE |= {"exp_name": "recipe", "factorize": False, "aug_strength": 0.0}
RECIPE |= {"sep_coef": 0.0, "recon_coef": 0.0, "ess_coef": 0.0}
# The defaults of `Args` that a preset or a task replaces. Edit one there, and your value wins over both.
STOCK = PRESETS["ear"] | {"action_repeat": 4, "episode_length": 1000}
STOCK |= {"eval_suites": ("clean", "color_hard", "video_easy"), "strong_augs": (), "exp_name": "ear", "factorize": True}
STOCK |= {"aug_strength": 1.0, "sep_coef": 0.01, "recon_coef": 1.0, "ess_coef": 0.2, "inverse_coef": 1.0}


def task_defaults(env_id: str) -> dict[str, Any]:
    if is_gym_id(env_id):
        return {"action_repeat": 1, "episode_length": 0, "eval_suites": (env_id,)}
    return {"action_repeat": {"cartpole": 8, "finger": 2}.get(env_id.split("-")[0], 4)}


def make_args(**given: Any) -> Args:
    """The given settings, with the paper's for this task in place of the others."""
    env_id = given["env_id"] = canonical_env_id(given.get("env_id", Args.env_id))
    method = RECIPE if given.get("recipe", Args.recipe) else {}
    defaults = PRESETS[given.get("preset", Args.preset)] | method | task_defaults(env_id)
    args = with_defaults(given, defaults)
    if args.variant == "paper" or not (args.sep_coef or args.recon_coef or args.ess_coef):
        args = with_defaults(given, defaults | {"inverse_coef": 0.0})
    check_args(args)
    weights = "sep_coef", "recon_coef", "ess_coef", "inverse_coef", "aug_strength", "consistency_coef"
    check_ranges(args, ("student_learning_rate",), fractions=("dropout", "target_aug_share"), unsigned=weights)
    if not args.factorize and (args.sep_coef or args.recon_coef or args.ess_on == "esf"):
        raise RunError("--no-factorize leaves no ESF, so it needs --sep-coef 0 --recon-coef 0, and no --ess-on esf.")
    if args.residual_block and not args.factorize:
        raise RunError("--no-factorize leaves no block, so it takes no --residual-block.")
    if len(args.strong_augs) > args.batch_size:
        raise RunError("--strong-augs share a batch, so they can be no more than --batch-size.")
    if args.factorize and args.batch_size * map_side(args) < 2:
        raise RunError("the factorization block normalises over the batch: raise --batch-size.")
    return args


# What a run did that was stored before these settings existed.
UNSAID = {"image_layout": "legacy", "variant": "paper"}


def format_1_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """What a run of format 1 did, where that is not today's default."""
    return {}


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


# ---------------------------------------- EAR's augmentations ----------------------------------------


def add_boxes(frames: Tensor, sides: Tensor) -> Tensor:
    """Adds squares with (B, N) `sides` and random colours to (B, T, C, H, W) frames in [0, 1], the same for all T."""
    count, _, channels, size, _ = frames.shape
    corners = (torch.rand((2, *sides.shape), device=frames.device) * (size + 1 - sides)).floor()
    offsets = torch.arange(size, device=frames.device) - corners[..., None]
    rows, columns = ((offsets >= 0) & (offsets < sides[..., None])).to(frames.dtype)  # (B, N, size) each
    colors = torch.rand((count, sides.shape[1], channels), device=frames.device, dtype=frames.dtype)
    return (frames + torch.einsum("bnc,bnh,bnw->bchw", colors, rows, columns)[:, None]).clamp_(0, 1)


def random_box(frames: Tensor, strength: float) -> Tensor:
    """50 boxes on 84 by 84 pixels, most of them a single pixel, as in the authors' release."""
    boxes = math.ceil(50 * strength * (frames.shape[-1] / 84) ** 2)
    return add_boxes(frames, (2 * torch.randn((len(frames), boxes), device=frames.device)).floor().clamp(min=1))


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


def color_jitter(frames: Tensor, strength: float) -> Tensor:
    """One draw for each sample, from the distributions of the authors' release."""
    noise = strength * torch.randn((4, len(frames)), device=frames.device)
    brightness, contrast = (1 + 0.5 * noise[:2]).clamp(0.5, 2)
    return recolor(frames, brightness, contrast, (1 + 0.5 * noise[2]).clamp(0.5, 5), (0.4 * noise[3]).clamp(0, 0.5))


# ---------------------------------------- EAR's helpers ----------------------------------------


def is_plain_sac(args: Args) -> bool:
    weights = args.sep_coef, args.recon_coef, args.ess_coef, args.inverse_coef, args.consistency_coef
    return not (args.aug_strength or any(weights))


def spreads(parts: dict[str, Tensor]) -> Losses:
    """How much each part varies across a few samples, with the noise of dropout and of the augmentations."""
    return {f"{name}_spread": parts[name][:8].float().std(0).mean() for name in ("eaf", "esf")}


def stacked(frames: Tensor) -> Tensor:
    return frames.flatten(1, 2).contiguous(memory_format=torch.channels_last)  # (B, T, C, H, W) -> (B, T C, H, W)


def halves(maps: Tensor) -> Sequence[Tensor]:
    """`maps.chunk(2)`, in an order of axes that keeps the gradient channels-last."""
    return maps.permute(0, 2, 3, 1).chunk(2)


def first_rows(maps: Tensor, count: int) -> Tensor:
    """`maps[:count]`, whose gradient stays channels-last. A plain slice's does not, which slows the layers before."""
    return maps.permute(0, 2, 3, 1)[:count].permute(0, 3, 1, 2)


class Dropout(nn.Dropout):
    """A CPU draws slowly, so at the rate of one half it cuts each draw into eight coins."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p == 0.5 and x.is_cpu):
            return super().forward(x)
        coins = torch.randint(-(2**63), 2**63 - 1, (math.ceil(x.numel() / 8),)).view(torch.uint8)[: x.numel()] & 2
        return x * coins.view(x.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2).to(x.dtype)


class Bypassed(Mixed):
    """x + block(x). The last normalisation starts with a small gain, so the ESF, -block(x), starts small."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        nn.init.constant_(layers[-1].get_parameter("weight"), 0.01)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


# ---------------------------------------- Strong augmentations ----------------------------------------


class Places(nn.Module):
    """Images to blend in: up to 10,000 from places/, or a stand-in."""

    def __init__(self) -> None:
        super().__init__()
        self.images, self.checksum = torch.empty(0), 0

    def load(self, args: Args, size: int, device: torch.device) -> dict[str, Any]:
        if folder := data_folder(args.data_dir, "places"):
            paths = find_files(folder, IMAGE_TYPES)
            images = np.stack([read_frames(path, size)[0] for path in paths[:: math.ceil(len(paths) / 10_000)]])
        else:
            images = np.concatenate([stand_in_video(1000 + i, size, length=2) for i in range(250)])  # no test video
        self.images = torch.from_numpy(images).permute(0, 3, 1, 2).to(device)
        self.checksum = zlib.crc32(images.tobytes())
        source = f"images from {folder.resolve()}" if folder else "stand-in images"
        say(f"Overlays: {len(images)} {source}" + ("" if folder else " (STAND-IN DATA)"))
        return {"data": f"{len(images)} {source}", "stand_in": folder is None, "checksum": self.checksum}

    def get_extra_state(self) -> int:
        return self.checksum

    def set_extra_state(self, state: int) -> None:
        if self.checksum not in (0, state):
            raise RunError("this run trained with other overlay images. Give the --data-dir that it began with.")

    def blend(self, frames: Tensor, share: Tensor | float = 0.5) -> Tensor:
        """Mixes one image into all frames of each (C, H, W) stack in [0, 1]."""
        images = self.images[torch.randint(len(self.images), (len(frames),), device=frames.device)]
        channels = torch.arange(frames.shape[1], device=frames.device) % 3
        return frames.lerp(to_input(images[:, channels], frames.dtype), share)


def random_convolution(obs: Tensor, stack: int) -> Tensor:
    """Filters all frames of a stack with one standard-normal 3 by 3 kernel, and squashes the result."""
    count, channels = len(obs), obs.shape[1] // stack
    kernels = torch.randn((count * channels, channels, 3, 3), device=obs.device, dtype=obs.dtype)
    frames = obs.unflatten(1, (stack, channels)).transpose(0, 1).flatten(1, 2)  # (stack, B * 3, H, W)
    filtered = F.conv2d(F.pad(frames, [1] * 4, mode="replicate"), kernels, groups=count).sigmoid()
    stacks = filtered.unflatten(1, (count, channels)).transpose(0, 1).flatten(1, 2)
    return stacks.contiguous(memory_format=torch.channels_last)


def rotate_and_shift(obs: Tensor, degrees: float, reach: int) -> Tensor:
    """Turns each stack by up to `degrees` and moves it by up to `reach` pixels. Its border fills the gaps."""
    count, size = len(obs), obs.shape[-1]
    angle = math.radians(degrees) * (2 * torch.rand((count, 1, 1), device=obs.device) - 1)
    moves = torch.randint(-reach, reach + 1, (2, count, 1), device=obs.device)
    x, y = (torch.arange(size, device=obs.device) + moves).clamp(0, size - 1) * (2 / (size - 1)) - 1
    x, y = x[:, None, :], y[:, :, None]
    grid = torch.stack([angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y], dim=3)
    return F.grid_sample(obs.float(), grid, padding_mode="border", align_corners=True).to(obs.dtype)


def strong_view(obs: Tensor, places: Places, args: Args) -> Tensor:
    """Gives each of `--strong-augs` an equal share of a batch, whose order is random already."""
    parts, reach = [], round(obs.shape[-1] * 16 / 84)
    for kind, part in zip(args.strong_augs, obs.tensor_split(len(args.strong_augs)), strict=True):
        if "conv" in kind:
            part = random_convolution(part, args.frame_stack)
        if "overlay" in kind:
            part = places.blend(part)
        if "rotate" in kind or "shift" in kind:
            part = rotate_and_shift(part, 180 if "rotate" in kind else 0, reach if "shift" in kind else 0)
        parts.append(part)
    return torch.cat(parts).contiguous(memory_format=torch.channels_last)


# ---------------------------------------- Our recipe ----------------------------------------


def random_scenes(count: int, channels: int, size: int, device: torch.device) -> Tensor:
    """Smooth coloured noise behind up to 25 rectangles, as (count, channels, size, size) in [0, 1]."""
    noise = F.interpolate(torch.rand((count, channels, 6, 6), device=device), size, mode="bilinear")
    centres, extents = size * torch.rand((2, 2, count, 25, 1), device=device)
    rows, columns = (torch.arange(size, device=device) - centres).abs() < extents**2 / (3 * size)  # (count, 25, size)
    numbers = torch.arange(1, 26, device=device, dtype=torch.uint8)[:, None]
    drawn = numbers <= torch.randint(26, (count, 1, 1), device=device)
    uppermost = ((numbers * (rows & drawn))[..., None] * columns[:, :, None]).amax(1, keepdim=True)  # 0 for none
    colors = torch.rand((count, channels, 26), device=device)
    painted = colors.gather(2, uppermost.flatten(2).long().expand(-1, channels, -1)).view_as(noise)
    return torch.where(uppermost > 0, painted, noise)


def random_videos(count: int, length: int, channels: int, size: int, device: torch.device) -> Tensor:
    """(count, length, channels, size, size). Each has its own share of colour, of grain and of change over time."""
    scenes = random_scenes(count * length, channels, size, device).unflatten(0, (count, length))
    saturation, grain, change = torch.rand((3, count, 1, 1, 1, 1), device=device)
    grey = scenes.mean(2, keepdim=True)
    scenes = grey.lerp(scenes, saturation) + 0.15 * grain * torch.randn_like(grey)
    return scenes[:, :1].lerp(scenes, change).clamp(0, 1)


def background_of(frames: Tensor) -> Tensor:
    """What a still camera sees without the body. The median over space removes the parts that never move."""
    usual, reach = frames.median(0).values, frames.shape[-1] // 8
    windows = F.pad(usual, [reach] * 4, mode="replicate").unfold(1, 2 * reach + 1, 1).unfold(2, 2 * reach + 1, 1)
    return windows.flatten(3).median(3).values


def paste(obs: Tensor, background: Tensor) -> Tensor:
    """Keeps what differs from one (C, H, W) `background` in each uint8 stack, and puts a video behind it."""
    channels, size, _ = background.shape
    frames = obs.unflatten(1, (-1, channels))  # (B, stack, C, H, W)
    foreground = (frames.short() - background).abs().amax(2, keepdim=True) > 30
    videos = 255 * random_videos(len(frames), frames.shape[1], channels, size, obs.device)
    return torch.where(foreground, frames, videos.to(torch.uint8)).flatten(1, 2)


class TeachingAgent(FactorizingAgent):
    """Explores by itself, and leaves tests to its student."""

    def __init__(self, args: Args, obs_shape: Sequence[int], action_dim: int) -> None:
        super().__init__(args, obs_shape, action_dim)
        self.student = Agent(args, obs_shape, action_dim)

    def act(self, frames: np.ndarray, explore: bool = False) -> np.ndarray:
        return super().act(frames, explore) if explore else self.student.act(frames)


class Recipe(EAR):
    """In neither paper: strong augmentations slow a critic down, so only a student sees them, and imitates the agent.

    SECANT (Fan et al., 2021) does so after training, and SAR's L_div within one network. Here one run trains both.
    """

    agent_class = TeachingAgent
    agent: TeachingAgent

    def __init__(self, args: Args, obs_shape: Sequence[int], action_dim: int) -> None:
        super().__init__(args, obs_shape, action_dim)
        self.places = Places()
        self.add_player("student", self.agent.student.parameters(), args.student_learning_rate)
        self.pastes = any("paste" in kind for kind in args.strong_augs)
        if self.pastes:
            frame_shape = obs_shape[0] // args.frame_stack, *obs_shape[1:]
            self.background = nn.Buffer(torch.zeros(frame_shape, dtype=torch.uint8))

    def update(self, replay: Replay) -> Losses:
        if self.pastes and self.updates % 500 == 0:
            self.background.copy_(background_of(replay.read(replay.frames, replay.draw(256))))
        if self.updates % 500 == 0:
            self.restart_dead_student()
        return super().update(replay)

    def restart_dead_student(self) -> None:
        """Until rewards come, the lesson is one action for all frames, and copying it can close a layer's ReLUs."""
        student, adam = self.agent.student, self.optimizers["student"].state
        gradients = [adam[each]["exp_avg"] for each in student.encoder.parameters() if each in adam]
        if gradients and all(mean.abs().max() < 1e-20 for mean in gradients):  # none for some 350 updates
            say(f"Update {self.updates}: no gradient reaches the student's encoder, so the student starts again.")
            student.apply(initialize)
            adam.clear()

    def pasted(self, obs: Tensor) -> Tensor:
        """Pastes the shares that name it. This comes before the crop or the shift, which move the background."""
        kinds = self.args.strong_augs
        shares = zip(kinds, obs.tensor_split(len(kinds)), strict=True)
        return torch.cat([paste(part, self.background) if "paste" in kind else part for kind, part in shares])

    def load_data(self) -> dict[str, Any] | None:
        overlay = any("overlay" in kind for kind in self.args.strong_augs)
        return self.places.load(self.args, self.args.image_size, self.device) if overlay else None

    def student_view(self, obs: Tensor) -> Tensor:
        """EAR's colour jitter on the shares that name it, and then SADA's augmentations."""
        kinds, stack = self.args.strong_augs, self.args.frame_stack
        parts = [
            color_jitter(part.unflatten(1, (stack, -1)), 1.0).flatten(1, 2) if "jitter" in kind else part
            for kind, part in zip(kinds, obs.tensor_split(len(kinds)), strict=True)
        ]
        return strong_view(torch.cat(parts), self.places, self.args)

    def control_losses(self, batch: Batch, eaf: Tensor, target: Tensor, train_actor: bool) -> tuple[Losses, Losses]:
        student = self.agent.student
        view = self.student_view(self.pixels(self.pasted(batch.obs)))
        with torch.no_grad():
            lesson = self.agent.actor(eaf).mean.tanh()
        imitation = F.mse_loss(student.actor(student.encoder(view)).mean.tanh(), lesson)
        losses, logs = super().control_losses(batch, eaf, target, train_actor)
        return losses | {"student": imitation}, logs | {"imitation": imitation}


# ---------------------------------------- Frames ----------------------------------------


def to_input(frames: Tensor, dtype: torch.dtype) -> Tensor:
    """From [0, 255] to [0, 1], in the type that sets the precision of the convolutions."""
    return frames.contiguous(memory_format=torch.channels_last).to(dtype) / 255  # in one step, it is 3 times slower


def augment(frames: Tensor, augmentation: str, size: int) -> Tensor:
    """A random `size` by `size` window of each (C, H, W) stack. A shift first repeats the border."""
    if augmentation == "none":
        return frames
    if augmentation == "shift":
        frames = F.pad(frames, [math.ceil(size * 4 / 84)] * 4, mode="replicate")
    windows = frames.unfold(2, size, 1).unfold(3, size, 1)  # a view, (B, C, top, left, size, size)
    top, left = torch.randint(windows.shape[2], (2, len(frames)), device=frames.device)
    return windows[torch.arange(len(frames), device=frames.device), :, top, left]


# ---------------------------------------- Collecting ----------------------------------------


class Collector:
    """Plays the policy into the replay buffer. With --overlap, the simulator lives on a thread of its own."""

    def __init__(self, learner: SAC, replay: Replay, run: "Run") -> None:
        self.args, self.learner, self.replay, self.run = learner.args, learner, replay, run
        self.thread = ThreadPool(1) if self.args.overlap else None
        self.env = self.start(make_env, self.args, training_suite(self.args))()
        self.pending: Callable[[], Any] | None = None
        self.done = True

    def start(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """What gives a call's result. The thread begins on it now."""
        call = functools.partial(function, *args, **kwargs)
        return self.thread.apply_async(call).get if self.thread else call

    def act(self) -> Callable[[], Any]:
        if self.done:
            self.obs = self.start(self.env.reset, seed=derive_seed(self.args.seed, "episode", self.run.step))()[0]
            self.score = 0.0
        if self.run.step < self.learner.random_steps:
            self.action = (2 * torch.rand(self.replay.steps.shape[1] - 2) - 1).numpy()
        else:
            self.action = self.learner.agent.act(self.obs[None], explore=True)[0]
            self.run.require_finite([torch.from_numpy(self.action)])
        return self.start(self.env.step, self.action)

    def look_ahead(self) -> None:
        """With --overlap, begins the next step before this one's update, so its policy is one update old."""
        self.pending = self.act() if self.thread and self.run.step < self.args.total_timesteps else None

    def step(self) -> None:
        stop_if_asked()
        next_obs, reward, terminated, truncated, _ = (self.pending or self.act())()
        self.replay.add(self.obs, self.action, reward, next_obs, terminated, first=self.done)
        self.obs = next_obs
        self.score += reward
        self.done = terminated or truncated
        self.run.step += 1
        if self.done:
            self.run.log_returns([self.score])
        self.run.save_if_due()

    def close(self) -> None:
        if self.thread:
            self.thread.apply_async(self.env.close).wait(2)  # a step may be stuck
        else:
            self.env.close()


def catch_up(learner: SAC, replay: Replay, run: "Run") -> None:
    """Makes the updates that are due, for a loop of your own."""
    for _ in due_updates(learner, run):
        learner.log(run, learner.update(replay))


@torch.no_grad()
def code_spread(learner: SAC, replay: Replay) -> float:
    """How much the critic's code, which lies in [-1, 1], differs between 32 states. Dropout adds nothing to it."""
    ends = torch.linspace(replay.oldest, replay.count - 1, 32, dtype=torch.float64).long()
    frames = replay.frames_before(ends, torch.arange(replay.stack - 1, -1, -1)).flatten(1, 2)
    agent = learner.eval().agent
    return learner.critic.project(agent.encoder(agent.see(frames))).var(0).mean().sqrt().item()


# ---------------------------------------- Environments ----------------------------------------


class Pixels(gym.Wrapper):
    """What the agent meets: actions in [-1, 1], and the last frames, square, stacked and channels first."""

    def __init__(self, env: gym.Env, args: Args, repeat: int) -> None:
        super().__init__(env)
        box = env.action_space
        if not isinstance(box, gym.spaces.Box) or not box.is_bounded():
            raise RunError(f"{env} has actions {box}. SAC needs a bounded Box; the PPO scripts take discrete ones.")
        self.box, self.repeat = box, repeat
        self.size, self.layout = frame_size(args), args.image_layout
        self.frames: deque[np.ndarray] = deque(maxlen=args.frame_stack)
        channels = args.frame_stack * len(self.resized(env.observation_space.sample()))
        self.observation_space = gym.spaces.Box(0, 255, (channels, self.size, self.size), np.uint8)
        self.action_space = gym.spaces.Box(-1, 1, (box.low.size,), np.float32)
        self.stack = args.frame_stack
        self.simulator_steps = repeat * env.metadata.get("action_repeat", 1)

    def resized(self, frame: np.ndarray) -> np.ndarray:
        frame = channels_last(frame, self.layout)
        parts = np.dsplit(frame, range(4, frame.shape[2], 4))  # OpenCV averages at most four channels at once
        squares = [cv2.resize(part, (self.size, self.size), interpolation=cv2.INTER_AREA) for part in parts]
        return np.dstack(squares).transpose(2, 0, 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        frame, info = self.env.reset(seed=seed, options=options)
        self.frames.extend([self.resized(frame)] * self.stack)
        return np.concatenate(self.frames), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        box = self.box
        total = 0.0
        outcome = {"success": False}
        scaled = box.low + (box.high - box.low) * (action.reshape(box.shape) + 1) / 2
        for _ in range(self.repeat):
            frame, reward, terminated, truncated, info = self.env.step(scaled.clip(box.low, box.high).astype(box.dtype))
            total += float(reward)
            if "success" in info:
                info = outcome = info | {"success": outcome["success"] or bool(info["success"])}
            if terminated or truncated:
                break
        self.frames.append(self.resized(frame))
        return np.concatenate(self.frames), total, terminated, truncated, info


def frame_size(args: Args) -> int:
    return round(args.image_size * 100 / 84) if args.augmentation == "crop" else args.image_size


def egl_devices(library: Any = None) -> dict[int, int]:
    """For each CUDA device of this process that EGL offers, its MUJOCO_EGL_DEVICE_ID."""
    try:
        library = library or ctypes.CDLL("libEGL.so.1")
    except OSError:
        return {}
    library.eglGetProcAddress.restype = ctypes.c_void_p
    addresses = [library.eglGetProcAddress(name) for name in (b"eglQueryDevicesEXT", b"eglQueryDeviceAttribEXT")]
    if not all(addresses):
        return {}
    list_devices = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(addresses[0])
    attribute = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(addresses[1])
    handles, count, cuda = (ctypes.c_void_p * 256)(), ctypes.c_int(), ctypes.c_ssize_t()
    list_devices(len(handles), handles, ctypes.byref(count))
    found: dict[int, int] = {}
    for index in range(count.value):
        if attribute(handles[index], 0x323A, ctypes.byref(cuda)):  # EGL_CUDA_DEVICE_NV, which Mesa refuses
            found.setdefault(cuda.value, index)
    return found


def render_on_own_gpu() -> None:
    """EGL numbers the GPUs in its own way, and would take the first whatever CUDA_VISIBLE_DEVICES says."""
    if "MUJOCO_EGL_DEVICE_ID" not in os.environ and torch.cuda.is_available() and 0 in (found := egl_devices()):
        os.environ["MUJOCO_EGL_DEVICE_ID"] = str(found[0])


def needs_opengl() -> contextlib.AbstractContextManager:
    render_on_own_gpu()
    return explained("cannot load DeepMind Control", "Install the `dmc` extra, or install it again.")


def control_suite() -> ModuleType:
    with needs_opengl():
        return importlib.import_module("dm_control.suite")


class Control(gym.Env):
    """A DeepMind Control task that repeats each action and then renders once. Subclasses restyle it."""

    def __init__(self, args: Args) -> None:
        self.args, self.size = args, frame_size(args)
        self.domain, task = args.env_id.split("-")
        self.task = control_suite().load(self.domain, task, task_kwargs={"time_limit": math.inf})
        self.physics = self.task.physics
        self.furnish()
        self.model, spec = self.physics.model, self.task.action_spec()
        self.action_space = gym.spaces.Box(spec.minimum, spec.maximum, spec.shape, np.float64)
        self.observation_space = gym.spaces.Box(0, 255, (self.size, self.size, 3), np.uint8)
        self.metadata = {"suite": {"definition": "the task as it is"}, "control_task": args.env_id}
        fps = round(1 / (args.action_repeat * self.task.control_timestep())) or 1
        self.metadata |= {"action_repeat": args.action_repeat, "render_modes": ["rgb_array"], "render_fps": fps}
        self.model.vis.global_.offwidth = self.model.vis.global_.offheight = self.size
        if args.fast_render:
            self.model.vis.quality.shadowsize = 0
        self.camera_id = 2 if self.domain == "quadruped" else 0
        with needs_opengl():
            from dm_control.mujoco import Camera

            self.camera = Camera(self.physics, self.size, self.size, self.camera_id)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if seed is not None:  # the physics has a stream of its own, which no distraction touches
            self.task.task.random.seed(seed)
            self.episode = 0
        self.episode = (options or {}).get("episode", getattr(self, "episode", 0)) + 1
        self.time = 0
        self.task.reset()
        self.restyle()
        self.last = self.frame()
        return self.last.copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, ended = 0.0, False
        for _ in range(min(self.args.action_repeat, self.args.episode_length - self.time)):
            step = self.task.step(action)
            reward += step.reward
            self.time += 1
            if ended := step.last() or bool(step.reward < self.args.min_reward):
                break
        self.last = self.frame()
        return self.last.copy(), reward, ended, self.time >= self.args.episode_length, {}

    def render(self) -> Any:
        return self.last.copy() if self.render_mode else None

    def furnish(self) -> None:
        """Adds to the scene, before it is first drawn."""

    def restyle(self) -> None:
        """Chooses the look of a new episode."""

    def frame(self) -> np.ndarray:
        flags = {"shadow": False, "reflection": False} if self.args.fast_render else None
        return self.camera.render(render_flag_overrides=flags).copy()

    def texture(self, name: str) -> int:
        """The index of the "skybox" or of the floor's "grid"."""
        import mujoco

        if (index := mujoco.mj_name2id(self.model.ptr, mujoco.mjtObj.mjOBJ_TEXTURE, name)) < 0:
            raise RunError(f"{self.domain} has no texture {name!r}, which this suite changes. Use --eval-suites clean.")
        return index

    def upload(self, texture: int, pixels: np.ndarray) -> None:
        import mujoco

        start, contexts = self.model.tex_adr[texture], self.physics.contexts
        self.model.tex_data[start : start + pixels.size] = pixels.ravel()
        with contexts.gl.make_current() as gl:
            gl.call(mujoco.mjr_uploadTexture, self.model.ptr, contexts.mujoco.ptr, texture)

    def close(self) -> None:
        self.physics.free()


def is_gym_id(name: str) -> bool:
    return name in gym.registry or bool(re.fullmatch(r".+-v\d+(:\d*\.?\d+)?|[\w.]+:[A-Z].*", name))


def canonical_env_id(name: str) -> str:
    """`domain-task` from any of its usual spellings. A Gymnasium id stays as it is."""
    name = name.strip()
    if name in gym.registry or re.fullmatch(r"[\w.]+:.+-v\d+", name):
        return name
    tasks = [f"{domain}-{task}" for domain, task in control_suite().ALL_TASKS]
    for task in tasks:
        if letters(re.sub(r"^(dm_control|dmc)[-_/:]|-v0$", "", name.lower())) == letters(task):
            return task
    if is_gym_id(name) and ":" in name:
        return name
    raise RunError(f"unknown task {name!r}.{suggestion(name, [*tasks, *gym.registry])} Tasks look like walker-walk.")


def make_env(args: Args, suite: str) -> Pixels:
    if not is_gym_id(suite):
        if is_gym_id(args.env_id):
            raise RunError(f"the suite {suite!r} needs a DeepMind Control task. Test {args.env_id} on Gymnasium ids.")
        control = Checked(make_control(args, suite), f"{args.env_id} ({suite})")
        return Pixels(control, replace(args, image_layout="auto"), repeat=1)
    render_on_own_gpu()
    env = make_gym_env(suite, args)
    done = 1
    if task := env.metadata.get("control_task"):  # a wrapper around one of our suites
        about = describe(env)
        env.metadata = env.metadata | {"suite": about | {"definition": f"{suite}: {about['definition']}"}}
    if not is_gym_id(args.env_id):  # the run counts control steps, of which the environment takes `done` by itself
        done = env.metadata.get("action_repeat", 1)
        if args.action_repeat % done or task not in (None, args.env_id):
            theirs, ours = f"{task or 'its task'} at action repeat {done}", f"{args.env_id} at {args.action_repeat}"
            raise RunError(f"the suite {suite} plays {theirs}, but the run has {ours}. Pass `run_args` on to DMC-v0.")
    limited = gym.wrappers.TimeLimit(env, math.ceil(args.episode_length / done)) if args.episode_length else env
    return Pixels(limited, args, args.action_repeat // done)


def check_suites(args: Args) -> tuple[tuple[int, ...], int]:
    """Opens every suite before training. Returns the shape of an observation and the size of an action."""
    spaces = {}
    for suite in dict.fromkeys([training_suite(args), *args.eval_suites]):
        with make_env(args, suite) as env:
            spaces[suite] = env.reset(seed=0)[0].shape, env.box.low.size
            about = describe(env)
            mark = " (STAND-IN DATA)" if about.get("stand_in") else ""
            say(f"Suite {suite}: {about['definition']}{mark}; each action for {env.simulator_steps} simulator steps")
            if is_gym_id(suite):
                warn_if_unseeded(suite, lambda: env.reset(seed=0)[0])
    if len(set(spaces.values())) > 1:
        raise RunError(f"all suites need the same number of channels and size of action, but they have {spaces}.")
    return spaces[training_suite(args)]


def describe(env: gym.Env) -> dict[str, Any]:
    """A suite's definition and data, which any environment can state in `metadata["suite"]`."""
    return env.metadata.get("suite", {"definition": str(env.unwrapped)})


# ---------------------------------------- Videos ----------------------------------------


DATA_FOLDERS = ("DAVIS", "video_easy", "video_hard", "places", "colors")
IMAGE_TYPES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
VIDEO_TYPES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".gif")


def letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def data_folder(data_dir: str, name: str) -> Path | None:
    """The user's folder of one data set, or None where the stand-in takes its place."""
    if not data_dir:
        return None
    paths = sorted(Path(data_dir).expanduser().glob("[!.]*"))
    known = [letters(each) for each in DATA_FOLDERS]
    if not any(letters(path.name) in known for path in paths):
        raise RunError(f"--data-dir {data_dir} must be a folder that holds one of {', '.join(DATA_FOLDERS)}.")
    found = [path for path in paths if path.name.lower() == name.lower()]
    found = found or [path for path in paths if name and letters(path.name) == letters(name)]
    if len(found) > 1:
        raise RunError(f"both {found[0]} and {found[1]} could be {name}. Rename one.")
    others = {letters(path.name): path for path in paths if letters(path.name) not in known}
    if not found and (near := difflib.get_close_matches(letters(name), others, 1)):
        say_once(f"warning: a stand-in takes the place of {name}. If {others[near[0]]} is that data set, rename it.")
    return found[0] if found else None


def find_files(folder: Path, types: tuple[str, ...]) -> list[Path]:
    """The files of these types at any depth, with frame2 before frame10, and no hidden ones or thumbnail folders."""
    paths, seen = [], set(folder.resolve().parents)
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # a link back up, or a second way to one folder
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not re.match(r"(?i)\.|(@eaDir|thumb(nail)?s?)$", name))
        paths += [Path(parent, name) for name in names if name.lower().endswith(types) and not name.startswith(".")]
    if not paths:
        raise RunError(f"{folder} is empty or unreadable: found no {' '.join(types)} file. Fill it or remove it.")
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def find_clips(folder: Path) -> dict[Path, list[Path]]:
    """Each video file and each folder of frames. Pictures named after the clips beside them, or few, are thumbnails."""
    clips: dict[Path, list[Path]] = {}
    for path in find_files(folder, IMAGE_TYPES + VIDEO_TYPES):
        clips.setdefault(path.parent if path.suffix.lower() in IMAGE_TYPES else path, []).append(path)
    for clip, files in list(clips.items()):
        if names := tuple(other.stem for other in clips if other.is_relative_to(clip) and other != clip):
            unnamed = [file for file in files if not file.name.startswith(names)]
            if len(unnamed) <= len(names) + 1 and len(files) <= 4 * len(names):
                del clips[clip]
    return clips


@functools.cache
def check_whole(path: Path, size: int, modified: float) -> None:
    """Refuses a file that is cut off, which OpenCV would pad or end early. Of a video, it decodes 1,000 packets."""
    import av

    try:
        if path.suffix.lower() in IMAGE_TYPES:
            iio.imread(path, plugin="pillow")
            return
        with av.open(path) as file:
            video, count, end = file.streams.video[0], 0, 0.0
            for packet in (packet for packet in file.demux() if packet.size):
                ticks = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                end = max(end, float(ticks * (packet.time_base or 0)))
                if packet.stream is video:
                    count += 1
                    if count <= 1000:
                        packet.decode()
            # FFmpeg shortens the duration of a cut AVI, but not its frames. An MP4 that was trimmed has too few, too.
            seconds = (file.duration or 0) / av.time_base
            seconds = video.frames * float(video.time_base or 0) if file.format.name == "avi" else seconds
            if end < seconds - (0.01 if count < video.frames else 0.5):
                raise EOFError(f"it is cut off after {count} frames")
    except (OSError, EOFError, IndexError, SyntaxError, av.FFmpegError) as error:
        raise RunError(f"cannot decode {path} ({error}). Replace it or remove it.") from error


def read_frames(path: Path, size: int, limit: int = 1) -> list[np.ndarray]:
    """An image, or the first frames of a video, as squares in RGB."""
    check_whole(path, path.stat().st_size, path.stat().st_mtime)
    if path.suffix.lower() in IMAGE_TYPES:
        decoded: Iterator[Any] = iter([cv2.imread(str(path))])
    else:
        video = cv2.VideoCapture(str(path))
        decoded = (video.read()[1] for _ in range(limit))
    frames = [cv2.resize(bgr, (size, size))[..., ::-1] for bgr in itertools.takewhile(lambda f: f is not None, decoded)]
    if not frames:
        raise RunError(f"cannot decode {path}. Replace it or remove it.")
    return frames


def stand_in_video(index: int, size: int, length: int = 50) -> np.ndarray:
    """A pan over coloured noise with detail at several scales. It is no natural video."""
    rng, side = np.random.default_rng(index), 2 * size
    layers = [cv2.resize(rng.normal(size=(n, n, 3)), (side, side)) / n**0.3 for n in (2, 6, 16, 48)]
    canvas = (127 + 127 * np.tanh(sum(layers))).astype(np.uint8)
    corners = np.linspace(rng.integers(size, size=2), rng.integers(size, size=2), length).astype(int)
    return np.stack([canvas[top : top + size, left : left + size] for top, left in corners])


class Videos:
    """The first `count` videos of a data set. A folder of images is one video."""

    def __init__(self, data_dir: str, name: str, count: int, official: Sequence[str] = ()) -> None:
        self.clips: list[list[Path]] = []
        self.count = count
        self.about: dict[str, Any] = {"data": f"{count} stand-in videos", "stand_in": True}
        if folder := data_folder(data_dir, name):
            folder = next(folder.glob("JPEGImages/480p"), folder)  # DAVIS keeps its masks beside its frames
            clips = find_clips(folder)
            chosen = [clips[folder / clip] for clip in official if folder / clip in clips]
            self.clips = (chosen or list(clips.values()))[:count]
            self.count, checksum = len(self.clips), 0
            for clip in self.clips:  # a bad file stops the run now, not when it ends
                checksum = zlib.crc32(read_frames(clip[0], size=8)[0].tobytes(), checksum)
                for path in clip:
                    check_whole(path, path.stat().st_size, path.stat().st_mtime)
                    checksum = zlib.crc32(b"%d" % path.stat().st_size, checksum)
            source = f"{self.count} videos from {folder.resolve()}"
            self.about = {"data": source, "stand_in": False, "checksum": checksum}

    def load(self, index: int, size: int) -> Sequence[np.ndarray]:
        """The frames of one video, cut off at 500 MB."""
        if not self.clips:
            return list(stand_in_video(index, size))
        limit = 500_000_000 // (3 * size**2)
        return [frame for path in self.clips[index][:limit] for frame in read_frames(path, size, limit)]


# ---------------------------------------- EAR's suites ----------------------------------------


class Painted(Control):
    """A task whose floor and sky can be drawn again in other colours."""

    def paint(self, name: str, **colors: Iterable[float]) -> None:
        """Has MuJoCo draw one of the suite's two textures, with `rgb1`, `rgb2` or `markrgb` changed."""
        import mujoco

        index, stock = self.texture(name), {"grid": "materials", "skybox": "skybox"}[name]
        assets = mujoco.MjSpec.from_string(control_suite().common.ASSETS[f"./common/{stock}.xml"].decode())
        for key, color in colors.items():
            setattr(assets.textures[0], key, np.clip(list(color), 0, 1))
        assets.textures[0].width = assets.textures[0].height = self.model.tex_width[index]
        self.upload(index, assets.compile().tex_data)


class Recolored(Painted):
    """The Generalization Benchmark's colours (Hansen and Wang, 2021), new in each episode.

    It picks one of the benchmark's 100 entries if colors/ has them for `suite`. Otherwise it draws from their
    distribution: afresh, or one of a fixed set of `choices`.
    """

    STOCK = ((0.1, 0.2, 0.3), (0.7, 0.5, 0.3), (0.4, 0.6, 0.8))  # floor, body, sky

    def __init__(self, args: Args, std: float, choices: int = 0, suite: str = "") -> None:
        folder = data_folder(args.data_dir, "colors") if suite else None
        self.entries = read_colors(folder / f"{suite}.csv") if folder else []
        super().__init__(args)
        self.std, self.choices = std, choices
        source = f"a fixed set of {choices} draws" if choices else "drawn afresh, not the benchmark's 100 entries"
        self.metadata["suite"] = {"definition": f"floor, body and sky colours of standard deviation {std}, {source}"}
        if folder:
            checksum = zlib.crc32(np.array(self.entries).tobytes())
            data = {"data": f"100 colours from {folder.resolve()}", "checksum": checksum}
            self.metadata["suite"] = {"definition": f"floor, body and sky colours of the benchmark's {suite}", **data}

    def choose(self) -> Sequence[np.ndarray]:
        """The colours of the floor's two kinds of square, of the body and of the sky."""
        if self.entries:
            return self.entries[self.np_random.integers(100)]
        rng = np.random.default_rng(self.np_random.integers(self.choices)) if self.choices else self.np_random
        floor, body, sky = rng.normal(self.STOCK, self.std).clip(0, 1)
        return floor, floor + 0.1, body, sky

    def restyle(self) -> None:
        dark, light, body, sky = self.choose()
        self.physics.named.model.mat_rgba["self", :3] = body
        self.paint("grid", rgb1=dark, rgb2=light)
        self.paint("skybox", rgb1=sky)


def read_colors(path: Path) -> list[Any]:
    try:
        return list(np.asarray_chkfinite(np.loadtxt(path, delimiter=",", encoding="utf-8-sig")).reshape(100, 4, 3))
    except (OSError, ValueError) as error:
        raise RunError(f"{path} must hold 100 rows of 12 numbers. Delete its folder, and download colors.") from error


class GreenScreen(Painted):
    """The Generalization Benchmark's videos, keyed in for the sky, and in `video_hard` for the floor too."""

    def __init__(self, args: Args, suite: str) -> None:
        super().__init__(args)
        hard, green = suite == "video_hard", (0.2, 0.8, 0.2)
        self.videos = Videos(args.data_dir, suite, 100 if hard else 10)
        for name in ("skybox", "grid") if hard else ("skybox",):
            self.paint(name, rgb1=green, rgb2=green, markrgb=green)
        definition = "video in place of the sky and the floor" if hard else "video in place of the sky"
        self.metadata["suite"] = {"definition": definition, **self.videos.about}

    def restyle(self) -> None:
        self.video = itertools.cycle(self.videos.load(self.episode % self.videos.count, self.size))

    def frame(self) -> np.ndarray:
        frame = super().frame()
        hue, saturation, value = cv2.split(cv2.cvtColor(frame.astype(np.float32) / 255, cv2.COLOR_RGB2HSV))
        green = (hue >= 100) & (hue <= 185) & (saturation >= 80 / 255) & (value >= 70 / 255)
        return np.where(green[..., None], next(self.video), frame)


# ---------------------------------------- This script's suites ----------------------------------------


def training_suite(args: Args) -> str:
    return args.env_id if is_gym_id(args.env_id) else "clean"


def make_control(args: Args, suite: str) -> Control:
    match suite:
        case "clean":
            return Control(args)
        case "color_easy" | "color_hard":
            return Recolored(args, std=0.1 if suite == "color_easy" else 0.2, suite=suite)
        case "video_easy" | "video_hard":
            return GreenScreen(args, suite)
    raise RunError(
        f"unknown suite {suite!r}. Use clean, color_easy, color_hard, video_easy, video_hard or a Gymnasium id."
    )


# ---------------------------------------- Evaluation ----------------------------------------


def evaluate(agent: Any, args: Args, suite: str, episodes: int, seed: int, video: Path | None = None) -> dict[str, Any]:
    """Plays whole episodes side by side, with the mean action, in environments and on random streams of their own.

    An agent with a memory has `for_episode`, which gives a fresh policy. It plays one episode at a time.
    """
    fresh = getattr(agent, "for_episode", None)
    returns, successes = [0.0] * episodes, list[bool | None]([None] * episodes)
    frames = []
    width = min(episodes, args.eval_envs) if getattr(agent, "batched", False) and not fresh else 1
    limit = max(args.eval_max_steps, args.episode_length)
    cut = False
    with contextlib.ExitStack() as stack, own_random_stream(seed):
        envs = [stack.enter_context(make_env(args, suite)) for _ in range(width)]
        for first in range(0, episodes, width):
            policy = fresh() if fresh else agent
            playing = {i: begin_episode(envs[i % width], seed, i) for i in range(first, min(first + width, episodes))}
            for _ in range(limit):
                stop_if_asked()
                if video and 0 in playing:
                    frames.append(envs[0].frames[-1].transpose(1, 2, 0))
                for i, action in zip(list(playing), policy.act(np.stack(list(playing.values()))), strict=True):
                    playing[i], reward, terminated, truncated, info = envs[i % width].step(action)
                    returns[i] += reward
                    successes[i] = successes[i] or info.get("success", successes[i])
                    if terminated or truncated:
                        del playing[i]
                if not playing:
                    break
            cut |= bool(playing)
    if video:
        write_video(video, frames)
    return evaluation_record(suite, describe(envs[0]), returns, successes, limit if cut else 0)


def begin_episode(env: gym.Env, seed: int, episode: int) -> np.ndarray:
    """A test's episode is the same in whichever environment plays it. A control suite picks its video by the number."""
    options = {"episode": episode} if "control_task" in env.metadata else None
    return env.reset(seed=derive_seed(seed, "episode", episode) if episode else seed, options=options)[0]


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


PACKAGES = ("torch", "numpy", "gymnasium", "dm_control", "mujoco", "distracting_control", "metaworld")
# What --resume may change: nothing that alters what is learned.
RESUMABLE = (
    *("total_timesteps", "run_dir", "data_dir", "resume", "checkpoint_seconds", "cuda", "compile"),
    *("torch_deterministic", "eval_suites", "eval_every", "eval_episodes", "eval_envs", "eval_max_steps"),
    *("capture_video", "keep_weights", "track", "wandb_project_name", "wandb_entity"),
)


def check_args(args: Args) -> None:
    check_common_args(args, is_gym_id(args.env_id))
    sizes = "num_convs", "num_filters", "feature_dim", "hidden_dim", "batch_size", "buffer_size", "eval_envs"
    others = "learning_starts", "policy_frequency", "target_network_frequency", "action_repeat", "init_alpha"
    unsigned = "alpha_learning_rate", "episode_length"
    check_ranges(args, sizes + others, ("tau", "encoder_tau", "min_reward"), unsigned)
    if args.min_reward and is_gym_id(args.env_id):
        raise RunError(
            """--min-reward needs a DeepMind Control task. Give DMC-v0 --env-kwargs '{"min_reward": ...}'."""
        )
    if map_side(args) < 1:
        raise RunError(f"--num-convs {args.num_convs} needs an --image-size of at least {4 * args.num_convs - 1}.")
    if args.buffer_size <= args.frame_stack:
        raise RunError(f"--buffer-size must be at least {args.frame_stack + 1}, the frames of one transition.")
    if not args.episode_length and not is_gym_id(args.env_id):
        raise RunError("--episode-length must be above 0 on DeepMind Control.")
    data_folder(args.data_dir, "")


def check_sizes(args: Args) -> None:
    """Refuses what cannot fit, before any of it is made. A weight has a gradient and two moments of Adam."""
    (device, dtype), cells = device_and_dtype(args), args.num_filters * map_side(args) ** 2
    layers = 2 * cells * args.feature_dim + 3 * args.hidden_dim * (args.hidden_dim + args.feature_dim)
    weights = 16 * (layers + 9 * args.num_filters**2 * (args.num_convs - 1))
    check_memory(weights, device, "lower --image-size, --hidden-dim, --feature-dim or --num-filters", "the networks")
    sample = args.frame_stack * frame_size(args) ** 2 + cells * (args.num_convs + 1) + 4 * args.hidden_dim
    for name, count in vars(args).items():  # a method may have batches of its own, or several copies of this one
        if name == "batch_size" or (re.fullmatch(r".*_batch_size|num_.*_augs", name) and count != getattr(Args, name)):
            needed = weights + dtype.itemsize * sample * count * (args.batch_size if name.endswith("_augs") else 1)
            check_memory(needed, device, f"lower {flag(name)}, --image-size or --frame-stack", "networks and a batch")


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
