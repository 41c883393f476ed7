"""EAR on SAC, the short edition: Choi et al., "Environment Agnostic Representation for Visual RL", ICCV 2023.

    python docs/short/sac_ear.py --env-id walker-walk

It follows the authors' release in Eq. 3 and in one more loss, because the printed equations collapse the features.
It tests on the task that it trained on. sac_dmc_ear.py, the same method, also has the paper's colours and videos.
"""

import copy
import math
import os
import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
import torch._dynamo  # Adam would load it later, and after Mesa has rendered that can crash the process
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.distributions import Normal
from torch.utils.tensorboard import SummaryWriter


@dataclass
class Args:
    env_id: str = "walker-walk"
    """a DeepMind Control task"""
    seed: int = 1
    """the seed of every random stream"""
    cuda: bool = True
    """use CUDA where there is one"""
    total_timesteps: int = 500_000
    """agent steps to train for"""
    eval_episodes: int = 10
    """episodes in the final test"""
    action_repeat: int = 4
    """control steps for each agent step; the papers have 8 on cartpole and 2 on finger"""
    image_size: int = 84
    """the side of the network's input"""
    frame_stack: int = 3
    """frames in an observation"""
    fast_render: bool = False
    """render without shadows and reflections"""
    sep_coef: float = 0.01
    """α, the weight of the separation loss"""
    recon_coef: float = 1.0
    """β, the weight of the reconstruction loss"""
    ess_coef: float = 0.2
    """γ, the weight of the state-shift loss"""
    inverse_coef: float = 1.0
    """the weight of the inverse-dynamics loss of the authors' release"""
    num_convs: int = 11
    """convolutions in the encoder"""
    num_filters: int = 32
    """channels of each convolution"""
    feature_dim: int = 100
    """the size of the actor's and the critic's projection"""
    hidden_dim: int = 1024
    """units in each hidden layer"""
    buffer_size: int = 500_000
    """transitions in the replay buffer"""
    batch_size: int = 128
    """transitions in an update"""
    learning_starts: int = 1000
    """random steps at the start; as many updates follow, then one for each step"""
    learning_rate: float = 1e-3
    """the learning rate of the networks"""
    alpha_learning_rate: float = 1e-4
    """the learning rate of the temperature"""
    gamma: float = 0.99
    """the discount"""
    tau: float = 0.01
    """the rate at which the target's Q heads follow"""
    encoder_tau: float = 0.05
    """the rate at which the target's encoder and projection follow"""


class Task:
    """A task from pixels. Its episodes all have the same length, and none ends in a terminal state."""

    def __init__(self, args: Args, seed: int) -> None:
        os.environ.setdefault("MUJOCO_GL", "egl")
        from dm_control import suite

        self.args = args
        self.env = suite.load(*args.env_id.split("-"), task_kwargs={"random": seed})
        self.size = round(args.image_size * 100 / 84)  # the network sees a crop
        self.length = 1000 // args.action_repeat
        self.action_dim = self.env.action_spec().shape[0]
        self.frames: deque[Tensor] = deque(maxlen=args.frame_stack)

    def render(self) -> Tensor:
        flags = {"shadow": False, "reflection": False} if self.args.fast_render else None
        frame = self.env.physics.render(self.size, self.size, camera_id=0, render_flag_overrides=flags)
        return torch.from_numpy(frame.copy()).permute(2, 0, 1)

    def reset(self) -> None:
        self.env.reset()
        self.frames.extend([self.render()] * self.args.frame_stack)

    def step(self, action: Tensor) -> float:
        reward = sum(self.env.step(action.numpy()).reward for _ in range(self.args.action_repeat))
        self.frames.append(self.render())
        return float(reward)


class Replay:
    """A row for each episode, so that neighbouring observations share their frames."""

    def __init__(self, args: Args, task: Task) -> None:
        self.stack, self.length = args.frame_stack, task.length
        self.capacity = min(args.buffer_size, args.total_timesteps)
        rows = math.ceil(self.capacity / self.length) + 1
        self.frames = torch.empty((rows, self.length + self.stack, 3, task.size, task.size), dtype=torch.uint8)
        self.actions = torch.empty((rows, self.length, task.action_dim))
        self.rewards = torch.empty((rows, self.length))
        self.count = 0

    def play(self, task: Task, action: Tensor) -> float:
        """Takes one step in the task, and stores it."""
        row, t = self.count // self.length % len(self.frames), self.count % self.length
        if t == 0:
            self.frames[row, : self.stack] = task.frames[-1]
        reward = task.step(action)
        self.frames[row, t + self.stack] = task.frames[-1]
        self.actions[row, t] = action
        self.rewards[row, t] = reward
        self.count += 1
        return reward

    def sample(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Frames, (B, stack + 1, 3, H, W), of which o_t lacks the last and o_t+1 the first; actions; rewards."""
        steps = torch.randint(max(0, self.count - self.capacity), self.count, (count,))
        row, t = steps // self.length % len(self.frames), steps % self.length
        frames = self.frames[row[:, None], t[:, None] + torch.arange(self.stack + 1)]
        return frames, self.actions[row, t], self.rewards[row, t]


def initialize(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear):
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    if isinstance(layer, nn.Conv2d):  # orthogonal at the kernel's centre, and 0 around it
        nn.init.zeros_(layer.weight)
        nn.init.orthogonal_(layer.weight.data[:, :, 1, 1], 2**0.5)
        nn.init.zeros_(layer.get_parameter("bias"))


def convolutions(args: Args) -> nn.Sequential:
    layers = nn.Sequential(nn.Conv2d(3 * args.frame_stack, args.num_filters, 3, stride=2), nn.ReLU())
    for _ in range(args.num_convs - 1):
        layers.extend([nn.Conv2d(args.num_filters, args.num_filters, 3), nn.ReLU()])
    return layers.apply(initialize)


def projection(args: Args) -> nn.Sequential:
    side = (args.image_size - 1) // 2 - 2 * (args.num_convs - 1)
    linear = nn.Linear(args.num_filters * side**2, args.feature_dim)
    return nn.Sequential(nn.Flatten(), linear, nn.LayerNorm(args.feature_dim), nn.Tanh()).apply(initialize)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers).apply(initialize)


class Actor(nn.Module):
    def __init__(self, args: Args, action_dim: int) -> None:
        super().__init__()
        self.net = nn.Sequential(projection(args), mlp(args.feature_dim, args.hidden_dim, 2 * action_dim))

    def forward(self, features: Tensor) -> Normal:
        mean, spread = self.net(features).chunk(2, dim=1)
        return Normal(mean, torch.exp(6 * spread.tanh() - 4))


def squashed_sample(policy: Normal) -> tuple[Tensor, Tensor]:
    """An action in [-1, 1] and its log-probability."""
    u = policy.loc + policy.scale * torch.randn_like(policy.loc)
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh² u)
    return u.tanh(), (policy.log_prob(u) - log_slope).sum(1)


class Critic(nn.Module):
    def __init__(self, args: Args, action_dim: int) -> None:
        super().__init__()
        self.project = projection(args)
        self.heads = nn.ModuleList(mlp(args.feature_dim + action_dim, args.hidden_dim, 1) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([self.project(features), action], dim=1)
        return self.heads[0](inputs).squeeze(1), self.heads[1](inputs).squeeze(1)


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, tau)


def random_crop(frames: Tensor, size: int) -> Tensor:
    """One window for all the frames of a sample, so that their feature maps line up."""
    tops, lefts = torch.randint(frames.shape[-1] - size + 1, (2, len(frames))).tolist()
    return torch.stack([x[..., i : i + size, j : j + size] for x, i, j in zip(frames, tops, lefts, strict=True)])


def random_box(frames: Tensor, strength: float) -> Tensor:
    """Adds small squares of random colours, the same to all the frames of a sample."""
    count, size, device = len(frames), frames.shape[-1], frames.device
    boxes = math.ceil(50 * strength * (size / 84) ** 2)
    side = (2 * torch.randn((count, boxes), device=device)).floor().clamp(min=1)
    start = (torch.rand((2, count, boxes), device=device) * (size + 1 - side)).floor()
    pixel = torch.arange(size, device=device)
    rows, columns = ((start[..., None] <= pixel) & (pixel < (start + side)[..., None])).float()
    color = torch.rand((count, boxes, 3), device=device)
    return (frames + torch.einsum("bnc,bnh,bnw->bchw", color, rows, columns)[:, None]).clamp(0, 1)


def color_jitter(frames: Tensor, strength: float) -> Tensor:
    noise = strength * torch.randn((4, len(frames)), device=frames.device).view(4, -1, 1, 1, 1, 1)
    brightness, contrast = (1 + 0.5 * noise[:2]).clamp(0.5, 2)
    saturation = (1 + 0.5 * noise[2]).clamp(0.5, 5)
    hue = math.tau * (0.4 * noise[3]).clamp(0, 0.5)
    grey = frames.mean(2, keepdim=True)
    quarter_turn = (frames.roll(1, 2) - frames.roll(-1, 2)) / math.sqrt(3)  # of each colour, about the grey axis
    frames = grey + saturation * (hue.cos() * (frames - grey) + hue.sin() * quarter_turn)
    mean = frames.mean((1, 2, 3, 4), keepdim=True)
    return (brightness * (mean + contrast * (frames - mean))).clamp(0, 1)


class Encoder(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        wide, narrow = args.num_filters, args.num_filters // 2
        self.base = convolutions(args)  # E^base
        self.fac = nn.Sequential(  # E^fac
            *(nn.Conv2d(wide, narrow, 3, padding=1), nn.BatchNorm2d(narrow), nn.ReLU(), nn.Dropout(0.5)),
            *(nn.Conv2d(narrow, narrow, 3, padding=1), nn.BatchNorm2d(narrow), nn.ReLU(), nn.Dropout(0.5)),
            *(nn.Conv2d(narrow, wide, 3, padding=1), nn.BatchNorm2d(wide)),
        ).apply(initialize)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 1: the environment-agnostic feature (EAF), and the environment-specific rest (ESF)."""
        f = self.base(obs)
        eaf = self.fac(f)
        return eaf, f - eaf


class EAR(nn.Module):
    """The critic's projection is P^q, and the target's is P^t."""

    def __init__(self, args: Args, action_dim: int) -> None:
        super().__init__()
        self.args, channels = args, args.num_filters
        self.encoder = Encoder(args)
        self.actor = Actor(args, action_dim)
        self.critic = Critic(args, action_dim)
        self.target_encoder = copy.deepcopy(self.encoder)
        self.target_critic = copy.deepcopy(self.critic)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.1)))
        self.acp = nn.Sequential(  # the action-conditioned predictor
            *(nn.Conv2d(channels + action_dim, 3 * channels, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(3 * channels)),
            nn.Conv2d(3 * channels, channels, 3, padding=1),
        )
        self.predictor = nn.Linear(args.feature_dim, args.feature_dim)  # Q^q
        self.inverse = mlp(2 * args.feature_dim, args.hidden_dim, action_dim)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.to(self.device)

        trained = nn.ModuleList([self.encoder, self.critic, self.acp, self.predictor, self.inverse])
        self.critic_optimizer = torch.optim.Adam(trained.parameters(), args.learning_rate)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.learning_rate)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.alpha_learning_rate, betas=(0.5, 0.999))
        self.updates = 0

    @torch.no_grad()
    def act(self, task: Task, explore: bool) -> Tensor:
        self.eval()
        start, size = (task.size - self.args.image_size) // 2, self.args.image_size
        obs = torch.cat(list(task.frames))[None, :, start : start + size, start : start + size]
        policy = self.actor(self.encoder(obs.to(self.device) / 255)[0])
        action = squashed_sample(policy)[0] if explore else policy.loc.tanh()
        return action[0].cpu()

    def update(self, frames: Tensor, action: Tensor, reward: Tensor) -> dict[str, Tensor]:
        """The actor, the temperature and the target move in every second update."""
        self.train()  # the target too, so it has dropout and the batch's statistics
        args, due, project = self.args, self.updates % 2 == 0, self.critic.project
        frames, action, reward = frames.to(self.device), action.to(self.device), reward.to(self.device)
        alpha = self.log_alpha.exp()

        # A₁ and A₂ play two environments. Each half of the batch has boxes in one and new colours in the other.
        first, second = (random_crop(frames, args.image_size) / 255).chunk(2)
        a1 = torch.cat([random_box(first, 1), color_jitter(second, 1)]).flatten(1, 2)
        a2 = torch.cat([color_jitter(first, 1), random_box(second, 1)]).flatten(1, 2)
        weak_next = torch.cat([color_jitter(first[:, 1:], 0.2), random_box(second[:, 1:], 0.2)]).flatten(1, 2)
        eaf, esf = self.encoder(torch.cat([a1[:, :-3], a2[:, 3:]]))  # of A₁(o_t) and A₂(o_t+1)
        eaf_t, eaf_next = eaf.chunk(2)
        esf_t, esf_next = esf.chunk(2)

        with torch.no_grad():
            target_eaf, _ = self.target_encoder(weak_next)
            goal = self.target_critic.project(target_eaf)
            next_action, next_log_prob = squashed_sample(self.actor(eaf_next))
            next_q = torch.min(*self.target_critic(target_eaf, next_action))
            target = reward + args.gamma * (next_q - alpha * next_log_prob)
        l_rl = sum(F.mse_loss(q, target) for q in self.critic(eaf_t, action))

        l_sep = F.cosine_similarity(eaf_t.mean((2, 3)), esf_t.mean((2, 3))).abs().mean()  # Eq. 2
        # Eq. 3 has the whole features of A₂(o_t) and A₁(o_t+1) as its goals. The authors' release has their EAFs.
        opposite, _ = self.encoder(torch.cat([a2[:, :-3], a1[:, 3:]]))
        f_t, f_next = opposite.chunk(2)
        l_recon = F.mse_loss(eaf_t + esf_next, f_t) + F.mse_loss(eaf_next + esf_t, f_next)  # Eq. 3
        l_recon = l_recon + 0.2 * (F.mse_loss(opposite, eaf) + F.mse_loss(opposite, esf))  # the release's other terms
        tiled = action[:, :, None, None].expand(-1, -1, *eaf_t.shape[2:])
        predicted = self.acp(torch.cat([eaf_t, tiled], dim=1))  # Eq. 4
        l_ss = -F.cosine_similarity(self.predictor(project(predicted)), goal).mean()  # Eq. 5
        l_inverse = F.mse_loss(self.inverse(torch.cat([project(eaf_t), project(eaf_next)], dim=1)), action)
        loss = l_rl + args.sep_coef * l_sep + args.recon_coef * l_recon + args.ess_coef * l_ss  # Eq. 6

        self.zero_grad()
        (loss + args.inverse_coef * l_inverse).backward()
        if due:
            new_action, log_prob = squashed_sample(self.actor(eaf_t.detach()))
            actor_loss = (alpha.detach() * log_prob - torch.min(*self.critic(eaf_t.detach(), new_action))).mean()
            actor_loss.backward(inputs=list(self.actor.parameters()))
            alpha_loss = alpha * (action.shape[1] - log_prob.detach()).mean()
            alpha_loss.backward()
            self.actor_optimizer.step()
            self.alpha_optimizer.step()
        self.critic_optimizer.step()

        if due:
            follow(self.target_encoder, self.encoder, args.encoder_tau)
            follow(self.target_critic.project, self.critic.project, args.encoder_tau)
            follow(self.target_critic.heads, self.critic.heads, args.tau)
        self.updates += 1
        return {"separation": l_sep, "reconstruction": l_recon, "state_shift": l_ss, "inverse_dynamics": l_inverse}


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    writer = SummaryWriter(f"runs/{args.env_id}__short_ear__{args.seed}__{int(time.time())}")
    task = Task(args, args.seed)
    replay = Replay(args, task)
    agent = EAR(args, task.action_dim)

    for step in range(args.total_timesteps):
        if step % task.length == 0:
            task.reset()
            score = 0.0
        if step < args.learning_starts:
            score += replay.play(task, 2 * torch.rand(task.action_dim) - 1)
        else:
            score += replay.play(task, agent.act(task, explore=True))
        if replay.count % task.length == 0:
            writer.add_scalar("charts/episodic_return", score, replay.count)
            print(f"Step {replay.count}: return {score:.1f}", flush=True)

        while replay.count >= args.learning_starts and agent.updates < replay.count:
            logs = agent.update(*replay.sample(args.batch_size))
            if agent.updates % 100 == 1:
                for name, term in logs.items():
                    writer.add_scalar(f"losses/{name}", term.item(), agent.updates)

    returns = []
    for _ in range(args.eval_episodes):
        task.reset()
        returns.append(sum(task.step(agent.act(task, explore=False)) for _ in range(task.length)))
    writer.add_scalar("eval/clean", np.mean(returns), args.total_timesteps)
    print(f"clean: return {np.mean(returns):.1f} over {args.eval_episodes} episodes")
    writer.close()


if __name__ == "__main__":
    main(tyro.cli(Args))
