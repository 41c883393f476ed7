"""Plain eager updates, organised as research code usually is: the yardstick of `speed.py`.

They use the scripts' networks and equations in float32 and channels first, on whole batches, with
one forward pass and one `backward` for each loss.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import ppo_procgen_sar as ppo
import sac_dmc_sar as sac


def make_plain(learner: Any) -> Any:
    """Takes the memory layout, the precision and the fused optimisers from a learner."""
    learner.to(learner.device, memory_format=torch.contiguous_format).dtype = torch.float32
    for module in learner.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    for name, fused in learner.optimizers.items():
        settings = {key: fused.defaults[key] for key in ("lr", "betas", "eps")}
        learner.optimizers[name] = torch.optim.Adam(learner.players[name], **settings)
    return learner


def step(learner: Any, player: str, loss: Tensor, max_norm: float | None = None) -> float:
    learner.zero_grad()
    loss.backward(retain_graph=player == "actor")
    if max_norm:
        nn.utils.clip_grad_norm_(learner.players[player], max_norm)
    learner.optimizers[player].step()
    return loss.item()


class PlainSAR(ppo.SAR):
    """SAR on PPO as in the authors' code: float frames, both branches in rollouts, a second pass for the generator."""

    def __init__(self, args: ppo.Args, obs_shape: Sequence[int], num_actions: int) -> None:
        super().__init__(args, obs_shape, num_actions)
        make_plain(self).fast_act = self.act

    @torch.no_grad()
    def act(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z = self.agent.encode(self.pixels(frames))
        style = ppo.style_of(z)
        log_pi, value = self.agent.decide(self.mixed(z, style))
        self.agent.decide(ppo.restyle(z, style, self.generator(z)))
        action = ppo.sample(log_pi)
        return action, log_pi.gather(1, action[:, None]).squeeze(1), value

    def update_minibatch(self, rollout: ppo.Batch, indices: Tensor) -> ppo.Losses:
        for player in self.players:
            losses, logs = self.losses(rollout.take(indices))
            step(self, player, losses[player], self.args.max_grad_norm)
        return {name: value.detach() for name, value in logs.items()}

    def update(self, rollout: ppo.Batch, step: int) -> ppo.Losses:
        return super().update(rollout._replace(obs=rollout.obs.float()), step)


def plain_sac_update(learner: Any, replay: Any) -> None:
    """One update of SAC, SAR or EAR, in which the critic, the actor and the generator each encode the batch."""
    args, agent, batch = learner.args, learner.train().agent, replay.sample(learner.args.batch_size)
    train_actor, adversarial = learner.updates % args.policy_frequency == 0, "generator" in learner.players

    def both_policies() -> tuple[Tensor, Any, Tensor]:
        z = agent.encoder.early(learner.pixels(batch.obs))
        style = sac.style_of(z)
        features = agent.encoder.late(sac.restyle(z, style, sac.mix_styles(style, True)) if args.mix_styles else z)
        policy = agent.actor(features)
        policy_adv = agent.actor(agent.encoder.late(sac.restyle(z, style, learner.generator(z, style))))
        return features, policy, sac.divergence(policy, policy_adv, args.variant)

    step(learner, "critic", learner.losses(batch, train_actor and adversarial)[0]["critic"])
    if train_actor:
        if adversarial:
            features, policy, l_div = both_policies()
        else:
            features = agent.encoder(learner.pixels(batch.obs)).detach()
            policy = agent.actor(features)
        action, log_prob = policy.sample()
        q, alpha = learner.critic(learner.critic.project(features.detach()), action), learner.log_alpha.exp()
        step(learner, "actor", sac.actor_loss(q, log_prob, alpha) + (args.adv_coef * l_div if adversarial else 0))
        step(learner, "alpha", sac.alpha_loss(alpha, log_prob, action.shape[1]))
    if adversarial:
        step(learner, "generator", -args.gen_coef * both_policies()[2])
    if learner.updates % args.target_network_frequency == 0:
        sac.follow(learner.target_encoder, agent.encoder, args.encoder_tau)
        sac.follow(learner.target_critic.project, learner.critic.project, args.encoder_tau)
        sac.follow(learner.target_critic.heads, learner.critic.heads, args.tau)
    learner.updates += 1
