"""SAR, and the SAC that the three control scripts share."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY_CONTROL, adain, batch_for, close, flat, gradient_of, gradients, small, train, update
from torch.distributions import Normal, TanhTransform, TransformedDistribution, kl_divergence

import sac_dmc_baselines as baselines
import sac_dmc_sar as sar


def test_defaults_are_table_s2():
    args = sar.make_args()
    assert (args.image_size, args.gamma, args.frame_stack, args.episode_length) == (84, 0.99, 3, 1000)
    assert (args.buffer_size, args.learning_rate, args.alpha_learning_rate) == (100_000, 1e-3, 1e-4)
    assert (args.num_convs, args.feature_dim, args.tau, args.encoder_tau, args.batch_size) == (3, 50, 0.01, 0.05, 128)
    assert (args.init_alpha, args.learning_starts, args.policy_frequency) == (0.1, 1000, 2)
    for task, row in {
        "walker-walk": (4, 0.01, 0.1),
        "cartpole-balance": (8, 0.01, 1.0),
        "reacher-easy": (4, 0.1, 0.1),
        "cheetah-run": (4, 0.1, 0.1),
        "finger-spin": (2, 0.01, 0.1),
    }.items():
        args = sar.make_args(env_id=task)
        assert (args.action_repeat, args.adv_coef, args.value_sim_coef) == row and args.gen_coef == args.adv_coef


@pytest.mark.parametrize(
    "typed, task",
    [
        *[(name, "walker-walk") for name in ("walker_walk", "walker:walk", "Walker Walk", "dm_control/walker-walk-v0")],
        ("ball_in_cup_catch", "ball_in_cup-catch"),
        ("finger-turn_easy", "finger-turn_easy"),
        ("humanoid_cmu-stand", "humanoid_CMU-stand"),
    ],
)
def test_spellings(typed, task):
    assert sar.parse_args(["--env-id", typed]).env_id == task


def gaussian(policy):
    return Normal(policy.mean, policy.log_std.exp())


def draw(policy):
    squashed = TransformedDistribution(gaussian(policy), TanhTransform(cache_size=1))
    action = squashed.rsample()
    return action, squashed.log_prob(action).sum(1)


def q_values(critic, features, action):
    return [head(torch.cat([critic.project(features), action], 1))[:, 0] for head in critic.heads]


@torch.no_grad()
def bellman_target(learner, batch):
    next_obs = batch.frames[:, 1:].flatten(1, 2) / 255
    action, log_prob = draw(learner.agent.actor(learner.agent.encoder(next_obs)))
    q = torch.min(*q_values(learner.target_critic, learner.target_encoder(next_obs), action))
    return batch.reward + torch.where(batch.terminated > 0, 0, 0.99 * (q - learner.log_alpha.exp() * log_prob))


@pytest.mark.parametrize("train_actor", [True, False])
def test_losses_and_their_routes_are_equations_4_to_13(train_actor):
    learner = small(sar, adv_coef=3.0, gen_coef=0.7, value_sim_coef=2.0)
    encoder, actor, critic, batch = learner.agent.encoder, learner.agent.actor, learner.critic, batch_for(sar, learner)
    grads, logs = gradients(learner, batch, train_actor)

    torch.manual_seed(2)
    target = bellman_target(learner, batch)
    z = encoder.early(batch.frames[:, :3].flatten(1, 2) / 255)
    var, mean = torch.var_mean(z[torch.rand(8).argsort()], (2, 3), correction=0, keepdim=True)
    own_var, own_mean = torch.var_mean(z, (2, 3), correction=0, keepdim=True)
    shift, stretch = learner.generator.net(z.detach()).tanh()[..., None, None].chunk(2, 1)
    z_adv = adain(z, own_mean + shift * (own_var + 1e-5) ** 0.5, own_var * (2**stretch) ** 2)
    features, features_adv = encoder.late(adain(z, mean, var)), encoder.late(z_adv)
    qs, qs_adv = q_values(critic, features, batch.action), q_values(critic, features_adv, batch.action)
    l_div = kl_divergence(gaussian(actor(features)), gaussian(actor(features_adv))).sum(1).mean()
    g_critic = sum(F.mse_loss(q, q_adv) for q, q_adv in zip(qs, qs_adv, strict=True))
    l_critic = sum(F.mse_loss(q, target) for q in qs) + 2 * g_critic + 3 * l_div * train_actor

    assert close(logs["divergence"], l_div) and close(logs["value_similarity"], g_critic)
    assert close(grads["critic"], gradient_of(l_critic, [*encoder.parameters(), *critic.parameters()]))
    assert close(grads["generator"], gradient_of(-0.7 * l_div, learner.generator.parameters()))
    assert ("actor" in grads) == ("alpha" in grads) == train_actor
    if train_actor:
        action, log_prob = draw(actor(features))
        alpha = learner.log_alpha.exp().detach()
        l_actor = (alpha * log_prob - torch.min(*q_values(critic, features, action))).mean() + 3 * l_div
        assert close(grads["actor"], gradient_of(l_actor, actor.parameters()))
        assert close(grads["alpha"], alpha * (-log_prob.mean() + 2))  # entropy above its target of -2 lowers α


@pytest.mark.parametrize("extreme, factor", [(-1, 0.5), (1, 2.0)])
def test_the_strongest_adversarial_style_keeps_the_content(extreme, factor):
    generator, z = sar.StyleGenerator(3), 0.2 * torch.randn(5, 3, 8, 8) + 0.3
    torch.nn.init.constant_(generator.net[-1].bias, 100.0 * extreme)
    std, mean = torch.std_mean(z, (2, 3), correction=0, keepdim=True)
    z_adv = sar.restyle(z, own := sar.style_of(z), generator(z, own))
    assert torch.allclose(z_adv, factor * (z - mean) + mean + extreme * std, atol=1e-3)


def test_sar_without_its_losses_and_mixing_takes_sacs_step():
    method, baseline = small(sar, adv_coef=0.0, value_sim_coef=0.0, mix_styles=False), small(baselines)
    baseline.load_state_dict(method.state_dict(), strict=False)
    before = flat(baseline.parameters())
    for seed in range(3):
        update(sar, method, batch_for(sar, method), seed)
        update(baselines, baseline, batch_for(baselines, baseline), seed)
    assert close(flat(method.parameters())[: len(before)] - before, flat(baseline.parameters()) - before)


def test_each_network_moves_at_its_own_pace():
    learner = small(sar, adv_start_step=2)
    names = "agent.encoder", "critic", "agent.actor", "target_encoder", "target_critic", "generator"
    moved = []
    for _ in range(4):
        before = {name: flat(learner.get_submodule(name).parameters()) for name in names}
        update(sar, learner, batch_for(sar, learner))
        moved.append([not torch.equal(flat(learner.get_submodule(name).parameters()), before[name]) for name in names])
    assert moved == [[1, 1, 1, 1, 1, 0], [1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 1]]


def test_targets_follow_at_their_rates():
    learner = small(sar)
    target, critic = learner.target_critic, learner.critic
    pairs = (
        (learner.target_encoder, learner.agent.encoder),
        (target.project, critic.project),
        (target.heads, critic.heads),
    )
    before = [flat(slow.parameters()) for slow, _ in pairs]
    update(sar, learner, batch_for(sar, learner))
    for (slow, fast), old, tau in zip(pairs, before, (0.05, 0.05, 0.01), strict=True):
        assert close(flat(slow.parameters()) - old, tau * (flat(fast.parameters()) - old))


@pytest.mark.parametrize("name, side, pad, offsets", [("crop", 100, 0, 17), ("shift", 84, 4, 9)])
def test_crops_and_shifts_are_windows_shared_by_a_stack(name, side, pad, offsets):
    torch.manual_seed(0)
    grid = torch.stack(torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij")).byte()
    out = sar.augment(grid.expand(300, -1, -1, -1), name, 84)
    corners = out[:, :, 40, 40].long() - 40
    assert corners.unique().tolist() == list(range(-pad, offsets - pad))
    assert torch.equal(out, (grid[:, :84, :84] + corners[..., None, None]).clamp(0, side - 1).byte())


def test_acting_takes_the_centre_and_the_mean():
    agent = small(sar, augmentation="crop").agent
    frames = np.random.default_rng(0).integers(256, size=(2, 9, 25, 25), dtype=np.uint8)
    mean = agent.actor(agent.encoder(torch.tensor(frames[..., 2:23, 2:23]) / 255)).mean.tanh()
    assert close(agent.act(frames), mean) and not close(agent.act(frames, explore=True), mean)


@pytest.mark.parametrize("name, terminal", [("Limited", False), ("Ending", True)])
def test_only_a_true_end_is_stored_as_terminal(name, terminal, tmp_path):
    train(sar, f"--env-id toys:Box{name}-v0 --image-size 16 --total-timesteps 6 --eval-episodes 1", tmp_path)
    frames, steps, _ = sar.load_tensors(tmp_path / "replay/0.pt")
    assert frames[:, 0, 0, 0].tolist() == [0, 50, 100, 150] * 2 and steps[:, -1].tolist() == [0, 0, 0, terminal] * 2


def test_a_gymnasium_environment_repeats_actions_and_stops_at_its_end():
    args = sar.make_args(env_id="toys:BoxEnding-v0", action_repeat=2)
    with sar.make_env(args, args.env_id) as env:
        env.reset()
        assert env.step(np.zeros(1))[1:3] == (2, False)
        obs, reward, terminated, *_ = env.step(np.zeros(1))
    assert (obs.shape, obs[::3, 0, 0].tolist(), reward, terminated) == ((9, 84, 84), [0, 100, 150], 1, True)


def test_a_run_on_the_real_task_labels_the_stand_in(tmp_path, capsys):
    results = train(sar, TINY_CONTROL + "moderate --total-timesteps 12 --capture-video", tmp_path)
    assert (results["global_step"], results["simulator_steps"]) == (12, 96)
    assert {suite: about["stand_in"] for suite, about in results["data"]["eval"].items()} == {"clean": 0, "moderate": 1}
    assert "moderate (stand-in)" in capsys.readouterr().out
    assert sar.iio.imread(tmp_path / "videos/moderate-12.mp4").shape == (4, 16, 16, 3)
    assert not sar.load_tensors(tmp_path / "replay/0.pt")[1][:, -1].any()  # three time limits, and no terminal state
