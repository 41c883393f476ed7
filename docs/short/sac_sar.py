"""SAR on SAC, the short edition: Lee, Ahn and Park, "Style-Agnostic Reinforcement Learning", ECCV 2022.

    python docs/short/sac_sar.py --env-id walker-walk

It tests on the task that it trained on. sac_dmc_sar.py, the same method, also has the paper's distractions.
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
from torch.distributions import Normal, kl_divergence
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
    adv_coef: float = 0.01
    """λ, the weight of the divergence in the actor's loss; Table S2 has it for each task, and this is walker's"""
    gen_coef: float = 0.01
    """λ', the weight of the divergence in the generator's loss; the paper sets it to λ"""
    value_sim_coef: float = 0.1
    """κ, the weight of the value similarity; this too is walker's"""
    num_convs: int = 3
    """convolutions in the encoder"""
    num_filters: int = 32
    """channels of each convolution"""
    feature_dim: int = 50
    """the size of the actor's and the critic's projection"""
    hidden_dim: int = 1024
    """units in each hidden layer"""
    buffer_size: int = 100_000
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
        self.size = args.image_size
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


def moments(z: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 8: μ(z) and σ(z)²."""
    return z.mean((2, 3), keepdim=True), z.var((2, 3), correction=0, keepdim=True)


def adain(z: Tensor, beta: Tensor, gamma_squared: Tensor) -> Tensor:
    """Eq. 7."""
    mean, var = moments(z)
    return (gamma_squared + 1e-5).sqrt() * (z - mean) / (var + 1e-5).sqrt() + beta


class Generator(nn.Module):
    """β_adv(z) and γ_adv(z)² for Eq. 10. It moves a mean by at most σ, and at most halves or doubles σ."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * channels, 2 * channels))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        mean, var = moments(z)
        shift, stretch = self.net(z.detach()).tanh().view(len(z), 2, -1, 1, 1).unbind(1)
        return mean + shift * (var + 1e-5).sqrt(), var * 4**stretch


class SAR(nn.Module):
    def __init__(self, args: Args, action_dim: int) -> None:
        super().__init__()
        self.args = args
        self.encoder = convolutions(args)
        self.actor = Actor(args, action_dim)
        self.critic = Critic(args, action_dim)
        self.target_encoder = copy.deepcopy(self.encoder)
        self.target_critic = copy.deepcopy(self.critic)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.1)))
        self.generator = Generator(args.num_filters)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.to(self.device)

        self.critic_parameters = [*self.encoder.parameters(), *self.critic.parameters()]
        self.critic_optimizer = torch.optim.Adam(self.critic_parameters, args.learning_rate)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.learning_rate)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.alpha_learning_rate, betas=(0.5, 0.999))
        self.generator_optimizer = torch.optim.Adam(self.generator.parameters(), args.learning_rate)
        self.updates = 0

    @torch.no_grad()
    def act(self, task: Task, explore: bool) -> Tensor:
        obs = torch.cat(list(task.frames)).to(self.device)
        policy = self.actor(self.encoder(obs[None] / 255))
        action = squashed_sample(policy)[0] if explore else policy.loc.tanh()
        return action[0].cpu()

    def update(self, frames: Tensor, action: Tensor, reward: Tensor) -> dict[str, Tensor]:
        """Algorithm 1, lines 9 to 14. The actor, the temperature and the target move in every second update."""
        args, due = self.args, self.updates % 2 == 0
        frames, action, reward = frames.to(self.device) / 255, action.to(self.device), reward.to(self.device)
        obs, next_obs = frames[:, :-1].flatten(1, 2), frames[:, 1:].flatten(1, 2)
        alpha = self.log_alpha.exp()

        with torch.no_grad():  # Eq. 5
            next_action, next_log_prob = squashed_sample(self.actor(self.encoder(next_obs)))
            next_q = torch.min(*self.target_critic(self.target_encoder(next_obs), next_action))
            target = reward + args.gamma * (next_q - alpha * next_log_prob)

        cut = 2 * round(0.7 * args.num_convs)  # styles change after 2 convolutions of 3
        early, late = self.encoder[:cut], self.encoder[cut:]
        z = early(obs)
        other = torch.randperm(len(z), device=self.device)
        features = late(adain(z, *moments(z[other])))  # Eq. 9
        features_adv = late(adain(z, *self.generator(z)))  # Eq. 10

        policy = self.actor(features)
        q1, q2 = self.critic(features, action)
        q1_adv, q2_adv = self.critic(features_adv, action)
        l_critic = F.mse_loss(q1, target) + F.mse_loss(q2, target)  # Eq. 6
        l_div = kl_divergence(policy, self.actor(features_adv)).sum(1).mean()
        g_critic = F.mse_loss(q1_adv, q1) + F.mse_loss(q2_adv, q2)

        # The losses share their forward pass, so each backward pass is kept to the parameters that it trains.
        self.zero_grad()
        critic_loss = l_critic + args.value_sim_coef * g_critic  # Eq. 13
        critic_loss.backward(inputs=self.critic_parameters, retain_graph=True)
        generator_loss = -args.gen_coef * l_div  # Eq. 12
        generator_loss.backward(inputs=list(self.generator.parameters()), retain_graph=True)
        if due:  # L_div trains the encoder too, and SAC's own term, on detached features, does not
            new_action, log_prob = squashed_sample(self.actor(features.detach()))
            l_actor = (alpha.detach() * log_prob - torch.min(*self.critic(features.detach(), new_action))).mean()
            actor_loss = l_actor + args.adv_coef * l_div  # Eq. 4 and 11
            actor_loss.backward(inputs=[*self.actor.parameters(), *self.encoder.parameters()])
            alpha_loss = alpha * (action.shape[1] - log_prob.detach()).mean()
            alpha_loss.backward()
            self.actor_optimizer.step()
            self.alpha_optimizer.step()
        self.critic_optimizer.step()
        self.generator_optimizer.step()

        if due:
            follow(self.target_encoder, self.encoder, args.encoder_tau)
            follow(self.target_critic.project, self.critic.project, args.encoder_tau)
            follow(self.target_critic.heads, self.critic.heads, args.tau)
        self.updates += 1
        return {"qf_loss": l_critic, "divergence": l_div, "value_similarity": g_critic, "alpha": alpha}


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    writer = SummaryWriter(f"runs/{args.env_id}__short_sar__{args.seed}__{int(time.time())}")
    task = Task(args, args.seed)
    replay = Replay(args, task)
    agent = SAR(args, task.action_dim)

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
