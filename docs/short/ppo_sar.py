"""SAR on PPO, the short edition: Lee, Ahn and Park, "Style-Agnostic Reinforcement Learning", ECCV 2022.

    python docs/short/ppo_sar.py --env-id starpilot

It follows the authors' code where that differs from the paper, as ppo_procgen_sar.py does. It needs Python 3.11+.
"""

import ctypes
import importlib.metadata
import sys
import time
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn
from torch.distributions import Categorical, kl_divergence
from torch.utils.tensorboard import SummaryWriter


@dataclass
class Args:
    env_id: str = "starpilot"
    """a Procgen game"""
    seed: int = 1
    """the seed of every random stream"""
    cuda: bool = True
    """use CUDA where there is one"""
    total_timesteps: int = 100_000_000
    """agent steps to train for"""
    num_levels: int = 200
    """training levels; all later levels are test levels"""
    eval_episodes: int = 100
    """episodes in each of the two final tests"""
    adv_coef: float = 0.1
    """λ, the weight of the divergence in the actor's loss; Table S1 has it for each game, and this is starpilot's"""
    gen_coef: float = 1.0
    """λ', the weight of the divergence in the generator's loss"""
    value_sim_coef: float = 1.0
    """κ, the weight of the value similarity; this too is starpilot's"""
    learning_rate: float = 5e-4
    """the learning rate of both Adams"""
    num_envs: int = 64
    """parallel environments"""
    num_steps: int = 256
    """steps of each environment in a rollout"""
    num_minibatches: int = 8
    """minibatches in an epoch"""
    update_epochs: int = 3
    """passes over each rollout"""
    gamma: float = 0.999
    """the discount"""
    reward_gamma: float = 0.99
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


class Games:
    """Copies of a game. A copy whose episode has ended starts the next at once."""

    def __init__(self, env_id: str, count: int, levels: range, seed: int) -> None:
        if sys.platform == "linux":  # the games link to Qt 5, which a wheel supplies
            qt = importlib.metadata.distribution("PyQt5-Qt5").locate_file("PyQt5/Qt5/lib/libQt5Gui.so.5")
            ctypes.CDLL(str(qt))
        import envpool

        settings = {"num_envs": count, "seed": seed, "start_level": levels.start, "num_levels": len(levels)}
        self.pool = envpool.make_gymnasium(f"{env_id.title()}Easy-v0", **settings)
        self.obs, _ = self.pool.reset()  # (N, 3, 64, 64), uint8
        self.scores = np.zeros(count)
        self.finished: list[float] = []

    def step(self, action: Tensor) -> tuple[np.ndarray, np.ndarray]:
        self.obs, reward, terminated, truncated, _ = self.pool.step(action.int().cpu().numpy())
        done = terminated | truncated
        self.scores += reward
        if done.any():
            self.finished += self.scores[done].tolist()
            self.scores[done] = 0
            first, info = self.pool.reset(np.flatnonzero(done).astype(np.int32))
            self.obs[info["env_id"]] = first
        return reward, done


class RewardScaler:
    """Divides rewards by the running standard deviation of the discounted return."""

    def __init__(self, args: Args) -> None:
        self.gamma = args.reward_gamma
        self.returns = np.zeros(args.num_envs)
        self.moments = RunningMeanStd()

    def __call__(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        self.returns = self.gamma * self.returns + reward
        self.moments.update(self.returns)
        self.returns[done] = 0
        return np.clip(reward / np.sqrt(self.moments.var + 1e-8), -10, 10)


def conv(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.net = nn.Sequential(conv(channels, channels), nn.ReLU(), conv(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        return x + self.net(x)


def block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs), nn.MaxPool2d(3, 2, 1), Residual(outputs), Residual(outputs))


class Agent(nn.Module):
    """The IMPALA network. Styles change between its second and its third block."""

    def __init__(self) -> None:
        super().__init__()
        self.early = nn.Sequential(block(3, 16), block(16, 32))
        self.late = nn.Sequential(block(32, 32), nn.ReLU(), nn.Flatten(), linear(32 * 8 * 8, 256, 2**0.5), nn.ReLU())
        self.actor = linear(256, 15, gain=0.01)
        self.critic = linear(256, 1, gain=1.0)

    def encode(self, obs: Tensor) -> Tensor:
        return self.early(obs / 255)  # z, (B, 32, 16, 16)

    def decide(self, z: Tensor) -> tuple[Categorical, Tensor]:
        hidden = self.late(z)
        return Categorical(logits=self.actor(hidden)), self.critic(hidden).squeeze(1)


def moments(z: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 8: μ(z) and σ(z)²."""
    return z.mean((2, 3), keepdim=True), z.var((2, 3), correction=0, keepdim=True)


def adain(z: Tensor, beta: Tensor, gamma_squared: Tensor) -> Tensor:
    """Eq. 7."""
    mean, var = moments(z)
    return (gamma_squared + 1e-5).sqrt() * (z - mean) / (var + 1e-5).sqrt() + beta


def mix_styles(z: Tensor) -> Tensor:
    """Eq. 9, but only a uniform share of the way to the other sample's style."""
    mean, var = moments(z)
    other = torch.randperm(len(z), device=z.device)
    share = torch.rand((len(z), 1, 1, 1), device=z.device)
    return adain(z, mean + share * (mean[other] - mean), var + share * (var[other] - var))


class Generator(nn.Module):
    """β_adv(z) and γ_adv(z)² for Eq. 10."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Linear(32 * 16 * 16, 2 * 32), nn.Tanh())

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        beta, spread = self.net(z).view(len(z), 2, 32, 1, 1).unbind(1)
        return beta, torch.exp(6 * spread - 4)


class SAR(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.agent = Agent().to(self.device)
        self.generator = Generator().to(self.device)
        self.agent_optimizer = torch.optim.Adam(self.agent.parameters(), args.learning_rate, eps=1e-5)
        self.generator_optimizer = torch.optim.Adam(self.generator.parameters(), args.learning_rate, eps=1e-5)

    @torch.no_grad()
    def collect(self, games: Games, scale: RewardScaler) -> list[Tensor]:
        """Algorithm 1, lines 2 to 7: one rollout, as the inputs of `update`."""
        args, agent = self.args, self.agent
        steps = []
        for _ in range(args.num_steps):
            obs = torch.tensor(games.obs, device=self.device)
            policy, value = agent.decide(mix_styles(agent.encode(obs)))
            action = policy.sample()
            reward, done = games.step(action)
            outcome = torch.tensor(np.array([scale(reward, done), done], np.float32), device=self.device)
            steps.append((obs, action, policy.log_prob(action), value, *outcome))
        obs, action, log_prob, value, rewards, dones = (torch.stack(column) for column in zip(*steps, strict=True))

        # Eq. 1, by generalized advantage estimation
        _, next_value = agent.decide(mix_styles(agent.encode(torch.tensor(games.obs, device=self.device))))
        advantage = torch.zeros_like(value)
        running = torch.zeros_like(next_value)
        for t in reversed(range(args.num_steps)):
            discount = args.gamma * (1 - dones[t])
            running = rewards[t] + discount * next_value - value[t] + discount * args.gae_lambda * running
            advantage[t] = running
            next_value = value[t]
        target = value + advantage
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-5)
        return [column.flatten(0, 1) for column in (obs, action, log_prob, value, advantage, target)]

    def update(
        self, obs: Tensor, action: Tensor, old_log_prob: Tensor, old_value: Tensor, advantage: Tensor, target: Tensor
    ) -> dict[str, float]:
        """Algorithm 1, lines 9 to 14, on one minibatch."""
        args, agent, epsilon = self.args, self.agent, self.args.clip_coef
        z = agent.encode(obs)
        z_mixed = mix_styles(z)  # Eq. 9
        beta, gamma_squared = self.generator(z.detach())
        z_adv = adain(z, beta, gamma_squared)  # Eq. 10
        policy, value = agent.decide(z_mixed)
        policy_adv, value_adv = agent.decide(z_adv)

        ratio = torch.exp(policy.log_prob(action) - old_log_prob)
        l_actor = -torch.min(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage).mean()  # Eq. 2
        clipped = old_value + (value - old_value).clamp(-epsilon, epsilon)
        l_critic = 0.5 * torch.max((value - target) ** 2, (clipped - target) ** 2).mean()  # Eq. 3
        entropy = policy.entropy().mean()
        l_div = kl_divergence(policy_adv, policy).mean()
        g_critic = 0.5 * F.mse_loss(value_adv, value.detach())

        actor_loss = l_actor - args.ent_coef * entropy + args.adv_coef * l_div  # Eq. 11
        generator_loss = -args.gen_coef * l_div  # Eq. 12
        critic_loss = args.vf_coef * l_critic + args.value_sim_coef * g_critic  # Eq. 13

        # The two pull L_div in opposite directions, so each backward pass is kept to its own parameters.
        self.zero_grad()
        (actor_loss + critic_loss).backward(inputs=list(agent.parameters()), retain_graph=True)
        generator_loss.backward(inputs=list(self.generator.parameters()))
        nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
        nn.utils.clip_grad_norm_(self.generator.parameters(), args.max_grad_norm)
        self.agent_optimizer.step()
        self.generator_optimizer.step()
        logs = {"policy_loss": l_actor, "value_loss": l_critic, "entropy": entropy, "divergence": l_div}
        return {name: term.item() for name, term in logs.items()}

    def learn(self, rollout: list[Tensor]) -> dict[str, float]:
        for _ in range(self.args.update_epochs):
            for indices in torch.randperm(len(rollout[0]), device=self.device).chunk(self.args.num_minibatches):
                logs = self.update(*(column[indices] for column in rollout))
        return logs

    @torch.no_grad()
    def test(self, levels: range) -> float:
        """The mean return, with no change of style. Only each copy's first episode counts: short ones come oftener."""
        games = Games(self.args.env_id, self.args.eval_episodes, levels, self.args.seed + 1_000_000)
        returns = np.zeros(self.args.eval_episodes)
        playing = np.ones(self.args.eval_episodes, bool)
        while playing.any():
            policy, _ = self.agent.decide(self.agent.encode(torch.tensor(games.obs, device=self.device)))
            reward, done = games.step(policy.sample())
            returns += np.where(playing, reward, 0)
            playing &= ~done
        return returns.mean()


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    writer = SummaryWriter(f"runs/{args.env_id}__short_sar__{args.seed}__{int(time.time())}")
    sar = SAR(args)
    games = Games(args.env_id, args.num_envs, range(args.num_levels), args.seed * args.num_envs)
    scale = RewardScaler(args)

    batch_size = args.num_envs * args.num_steps
    for step in range(batch_size, args.total_timesteps + batch_size, batch_size):
        rollout = sar.collect(games, scale)
        for name, term in sar.learn(rollout).items():
            writer.add_scalar(f"losses/{name}", term, step)
        if games.finished:
            writer.add_scalar("charts/episodic_return", np.mean(games.finished), step)
            print(f"Step {step}: return {np.mean(games.finished):.2f}", flush=True)
            games.finished.clear()

    for suite, levels in ("train", range(args.num_levels)), ("test", range(args.num_levels, 2**31 - 1)):
        score = sar.test(levels)
        writer.add_scalar(f"eval/{suite}", score, args.total_timesteps)
        print(f"{suite}: return {score:.2f} over {args.eval_episodes} episodes")
    writer.close()


if __name__ == "__main__":
    main(tyro.cli(Args))
