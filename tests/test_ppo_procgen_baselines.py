import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    TINY_PPO,
    adain,
    batch_for,
    close,
    count,
    flat,
    gradient_of,
    gradients,
    small,
    train,
    update,
    weights,
)
from torch.distributions import Categorical, kl_divergence

import ppo_procgen_baselines as ppo
import ppo_procgen_sar as sar


def outputs(agent, obs):
    log_pi, value = agent.decide(agent.encode(obs.float()))
    return Categorical(logits=log_pi), value


def drac_terms(agent, clean, augmented):
    with torch.no_grad():
        pi, value = outputs(agent, clean)
    pi_aug, value_aug = outputs(agent, augmented)
    return kl_divergence(pi, pi_aug).mean() + ((value - value_aug) ** 2).mean() / 2


@pytest.mark.parametrize(
    "algo, size", [("ppo", 626), ("rad", 626), ("ucb_drac", 626), ("mixstyle", 626), ("darl", 678)]
)
def test_sizes_are_table_3(algo, size):
    assert round(count(ppo.make_learner(ppo.make_args(algo=algo), (64, 64, 3), 15)) / 1000) == size


@pytest.mark.parametrize("algo, mix_styles", [("mixstyle", True), ("ppo", False)])
def test_sar_without_its_losses_takes_the_baselines_step(algo, mix_styles):
    method = small(sar, adv_coef=0.0, value_sim_coef=0.0, mix_styles=mix_styles, num_minibatches=2)
    baseline = small(ppo, algo=algo, num_minibatches=2)
    baseline.agent.load_state_dict(method.agent.state_dict())
    before = flat(method.agent.parameters())
    update(sar, method, batch_for(sar, method))
    update(ppo, baseline, batch_for(ppo, baseline))
    assert close(flat(method.agent.parameters()) - before, flat(baseline.agent.parameters()) - before)


@pytest.mark.parametrize("script, algo", [(sar, {}), *((ppo, {"algo": algo}) for algo in ppo.ALGORITHMS)])
def test_impoola_averages_the_last_map_and_every_algorithm_trains_it(script, algo):
    learner = small(script, **algo, encoder="impoola", encoder_width=2, num_minibatches=1, update_epochs=1)
    agent, batch = learner.agent, batch_for(script, learner, 20)
    z = agent.encode(learner.pixels(batch.obs))
    pooled = F.avg_pool2d(agent.late[0](z).relu(), 2).flatten(1)
    assert pooled.shape == (20, 64) and close(agent.late(z), agent.late[3](pooled).relu())
    before = copy.deepcopy(agent)
    update(script, learner, batch)
    assert not any(map(torch.equal, before.parameters(), agent.parameters()))


def test_mixstyle_interpolates_statistics_and_keeps_content():
    learner = small(ppo, algo="mixstyle")
    obs = learner.pixels(batch_for(ppo, learner).obs)
    torch.manual_seed(0)
    mixed = learner.features(obs)
    torch.manual_seed(0)
    partner, share, z = torch.rand(8).argsort(), torch.rand(8, 1, 1, 1), learner.agent.encode(obs)
    var, mean = torch.var_mean(z, (2, 3), correction=0, keepdim=True)
    assert close(mixed, adain(z, *(x + share * (x[partner] - x) for x in (mean, var)))) and not close(mixed, z)


@pytest.mark.parametrize("name", ["translate", "color_cutout"])
def test_rad_is_ppo_on_augmented_frames(name):
    rad, plain = small(ppo, algo="rad", augmentation=name), small(ppo)
    batch = batch_for(ppo, rad)
    torch.manual_seed(2)
    augmented = batch._replace(obs=ppo.AUGMENTATIONS[name](batch.obs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
    assert close(gradients(rad, batch)[0]["agent"], gradients(plain, augmented)[0]["agent"])
    assert not close(gradients(rad, batch)[0]["agent"], gradients(plain, batch)[0]["agent"])


@pytest.fixture
def frames():
    torch.manual_seed(0)
    return torch.randint(1, 256, (1, 3, 64, 64), dtype=torch.uint8).expand(40, -1, -1, -1)


def test_translate_is_a_window_of_the_padded_frame(frames):
    padded = F.pad(frames[0].float(), [12] * 4, mode="replicate").unfold(1, 64, 1).unfold(2, 64, 1)
    found = [(padded == out[:, None, None]).all((0, 3, 4)).nonzero()[0] for out in ppo.translate(frames[:12])]
    assert len(torch.stack(found).unique(dim=0)) > 9


def test_cutouts_paint_the_authors_box(frames):
    for out in ppo.cutout(frames):
        rows, columns = (out[0] == 0).nonzero().T
        h, w = len(rows.unique()), int(columns.min()) - 24
        assert 7 <= h <= 21 and rows.min() == 12 + h and len(rows) == h * min(w, 40 - w)
    colors = [out[:, (out != frames[0]).any(0)].unique(dim=1) for out in ppo.color_cutout(frames)]
    assert torch.cat(colors, dim=1).unique(dim=1).shape == (3, 40)


@pytest.mark.parametrize("name, turns", [("flip", None), ("rotate", 4)])
def test_flips_and_rotations(frames, name, turns):
    frame = frames[0]
    options = [frame.rot90(k, (1, 2)) for k in range(turns)] if turns else [frame, frame.flip(1)]
    picks = {[torch.equal(out, option) for option in options].index(True) for out in ppo.AUGMENTATIONS[name](frames)}
    assert len(picks) == len(options)


def test_grayscale_and_random_convolution(frames):
    assert close(ppo.grayscale(frames)[0, 2], torch.tensor([0.299, 0.587, 0.114]) @ frames[0].float().transpose(0, 1))
    torch.manual_seed(0)
    out = ppo.random_conv(frames)
    torch.manual_seed(0)
    kernels = torch.randn(40, 3, 3, 3, 3) * math.sqrt(2 / (27 + 27))
    assert close(out, torch.stack([F.conv2d(frames[0].float(), kernel, padding=1) for kernel in kernels]))


def test_color_jitter_differs_between_frames_and_stays_in_range(frames):
    out = ppo.color_jitter(frames)
    assert len(out.mean((1, 2, 3)).unique()) == 40 and out.min() >= 0 and 200 < out.max() <= 255


def test_drac_adds_two_regularisers_with_a_fixed_clean_side():
    drac, plain = small(ppo, algo="drac", augmentation="grayscale", drac_coef=3.0), small(ppo)
    batch = batch_for(ppo, drac)
    clean = batch.obs.permute(0, 3, 1, 2)
    terms = 3 * drac_terms(drac.agent, clean, ppo.grayscale(clean))
    extra = gradients(drac, batch)[0]["agent"] - gradients(plain, batch)[0]["agent"]
    assert close(extra, gradient_of(terms, drac.agent.parameters()))
    assert gradient_of(terms, drac.agent.early.parameters()).norm() > 0


def test_the_bandit_follows_its_rule_and_finds_the_best_arm(monkeypatch):
    monkeypatch.setattr(ppo.PPO, "update", lambda *_: {})
    learner = small(ppo, algo="ucb_drac", ucb_window=3, ucb_coef=1.0)
    arms, batch = list(learner.returns), batch_for(ppo, learner)
    history, picks, payoff = {arm: [] for arm in arms}, [], 0.0
    for t in range(1, 60):
        learner.update(batch._replace(value_target=torch.tensor([payoff])), 0)
        means = {arm: sum(seen[-3:]) / max(1, len(seen[-3:])) for arm, seen in history.items()}
        assert learner.arm == max(arms, key=lambda a: means[a] + math.sqrt(math.log(t) / (len(history[a]) + 1)))
        payoff = 0.5 * (learner.arm == "rotate") + t / 1024
        history[learner.arm].append(payoff)
        picks.append(learner.arm)
    assert len(set(picks)) == 8 and max(arms, key=picks.count) == "rotate"
    torch.manual_seed(0)
    augmented = learner.augmented(batch.obs)
    torch.manual_seed(0)
    assert torch.equal(augmented, learner.pixels(batch.obs, picks[-1]))


def test_the_meta_gradient_is_that_of_the_unrolled_inner_step():
    learner = small(ppo, algo="meta_drac", learning_rate=5.0, drac_coef=1.0, chunk_size=3)
    batch = batch_for(ppo, learner, 12)
    clean, start = batch.obs.permute(0, 3, 1, 2), list(learner.augmenter.parameters())

    def loss(frames, weights):
        return drac_terms(learner.agent, frames, 255 * F.conv2d(frames / 255, *weights, padding=1))

    inner = torch.autograd.grad(loss(clean[:8], start), start, create_graph=True)
    stepped = [weight - 5 * grad for weight, grad in zip(start, inner, strict=True)]
    outer = loss(clean[8:], stepped)
    meta = flat(learner.meta_gradient(batch, torch.arange(8), torch.arange(8, 12)))
    assert close(meta, gradient_of(outer, start), 0.01)
    assert not close(meta, gradient_of(outer, stepped), 0.03)  # the first-order shortcut is not enough


def test_the_meta_gradient_is_applied_and_only_it_sees_the_last_tenth():
    learner = small(ppo, algo="meta_drac", num_minibatches=2)
    other, batch, before = copy.deepcopy(learner), batch_for(ppo, learner, 20), flat(learner.augmenter.parameters())
    update(ppo, learner, batch)
    update(ppo, other, batch._replace(obs=torch.cat([batch.obs[:18], 255 - batch.obs[18:]])))
    assert torch.equal(flat(learner.agent.parameters()), flat(other.agent.parameters()))
    after = flat(learner.augmenter.parameters())
    assert not torch.equal(after, before) and not torch.equal(after, flat(other.augmenter.parameters()))


@pytest.mark.parametrize("revision", [1, 2])
def test_darl_trains_the_classifier_and_reverses_its_gradient_for_the_encoder(revision):
    darl, plain = small(ppo, algo="darl", total_timesteps=1000, num_minibatches=1, revision=revision), small(ppo)
    batch = batch_for(ppo, darl)
    darl.update(batch, 100)
    plain.agent.load_state_dict(darl.agent.state_dict())
    agent, size = darl.agent, count(darl.agent)
    hidden = agent.late(agent.encode(batch.obs.permute(0, 3, 1, 2)))
    if revision == 2:
        hidden = (hidden - hidden.mean(1, True)) / (hidden.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    logits = darl.classifier(hidden)
    loss = -0.9 * Categorical(logits=logits).log_prob(batch.level).mean()
    grads = gradients(darl, batch)[0]["agent"]
    assert close(grads[size:], gradient_of(loss, darl.classifier.parameters()))
    extra = grads[:size] - gradients(plain, batch)[0]["agent"]
    assert close(extra, -math.tanh(5 * 0.1) * gradient_of(loss, agent.parameters()))


def test_level_labels_belong_to_their_frames():
    learner = small(ppo, algo="darl", num_levels=2, num_envs=4, num_steps=400)
    learner.fast_act = lambda frames: (torch.randint(15, (4,)), torch.zeros(4), torch.zeros(4))
    envs = ppo.make_envs(learner.args, "train", 4, 0)
    rollout, returns = ppo.Collector(learner, envs, ppo.RewardNormalizer(4, 0.9)).collect()
    fresh = ppo.make_envs(learner.args, "train", 16, 1).reset()
    starts = {frame.tobytes(): level for frame, level in zip(fresh.obs, fresh.level, strict=True)}
    labels = [(starts.get(frame.numpy().tobytes()), level) for frame, level in zip(*rollout[:2], strict=True)]
    labels = [(truth, int(level)) for truth, level in labels if truth is not None]
    assert set(labels) == {(0, 0), (1, 1)} and len(labels) >= len(returns) > 4


@pytest.mark.parametrize("algo", ppo.ALGORITHMS)
def test_each_trains_and_resumes_on_the_real_game(algo, tmp_path):
    train(ppo, TINY_PPO + f"--algo {algo} --total-timesteps 64 --eval-suites test", tmp_path)
    before = weights(ppo, tmp_path)
    results = train(ppo, "--resume --total-timesteps 96", tmp_path)
    assert (results["algo"], results["global_step"], len(results["eval"]["test"])) == (algo, 96, 1)
    assert not any(torch.equal(value, before[name]) for name, value in weights(ppo, tmp_path).items())
    state = ppo.read_checkpoint(tmp_path)["state"]
    assert state["agent_optimizer"]["state"][0]["step"] == 6
    if algo == "ucb_drac":
        assert sum(map(len, state["learner"]["_extra_state"][1].values())) == 2
