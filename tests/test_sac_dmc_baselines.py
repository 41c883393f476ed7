import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    TINY_CONTROL,
    TINY_VAI,
    batch_for,
    close,
    count,
    flat,
    gradient_of,
    gradients,
    same,
    small,
    train,
    update,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sac_dmc_baselines as sac


def q_loss(learner, obs, action, target):
    code = learner.critic.project(learner.agent.encoder(obs))
    return sum(F.mse_loss(q, target) for q in learner.critic(code, action))


def test_presets_and_sizes():
    for algo, preset, network in [
        ("sac", None, (3, 50, "none", 100_000)),
        ("sac", "ear", (11, 100, "crop", 500_000)),
        ("drq", None, (3, 50, "shift", 100_000)),
        ("curl", None, (3, 50, "crop", 100_000)),
        ("dr", None, (11, 100, "crop", 500_000)),
        ("svea", None, (11, 100, "shift", 500_000)),
        ("vai", None, (4, 100, "crop", 250_000)),
        ("vai", "sar", (3, 50, "none", 100_000)),
    ]:
        args = sac.make_args(algo=algo, **({"preset": preset} if preset else {}))
        assert (args.num_convs, args.feature_dim, args.augmentation, args.buffer_size) == network
    vai = sac.MaskedAgent(sac.make_args(algo="vai"), (9, 100, 100), 1)
    assert count(vai.mask) == 17_091 and count(vai) / 2**20 == pytest.approx(4.88, abs=0.01)  # EAR's Table 1


def test_dr_trains_on_100_fixed_colours(monkeypatch):
    args = sac.make_args(algo="dr", env_id="cartpole-swingup", fast_render=True)
    monkeypatch.setattr(sac.Recolored, "paint", lambda *_, **__: None)
    colors = set()
    with sac.make_env(args, sac.training_suite(args)) as env:
        for seed in range(1000):
            env.unwrapped.np_random = np.random.default_rng(seed)
            env.unwrapped.restyle()
            colors.add(tuple(env.unwrapped.physics.named.model.mat_rgba["self"]))
    assert len(colors) == 100


def test_curl_matches_two_crops_against_the_momentum_encoder():
    learner = small(sac, algo="curl")
    batch = batch_for(sac, learner)
    grads, logs = gradients(learner, batch, False)
    torch.manual_seed(2)
    learner.target(batch)
    query = learner.critic.project(learner.agent.encoder(learner.pixels(batch.obs)))
    key = learner.target_critic.project(learner.target_encoder(learner.pixels(batch.obs)))
    loss = F.cross_entropy(torch.einsum("id,de,je->ij", query, learner.bilinear, key), torch.arange(8))
    assert close(logs["contrastive"], loss) and close(grads["curl"], gradient_of(loss, learner.players["curl"]))
    assert grads["curl"][: count(learner.agent.encoder)].norm() > 0


def test_drq_averages_k_targets_and_m_losses(monkeypatch):
    learner = small(sac, algo="drq", num_target_augs=3, num_online_augs=2)
    batch, views = batch_for(sac, learner), []
    monkeypatch.setattr(sac.Policy, "sample", lambda self: (self.mean.tanh(), self.log_std.sum(1)))
    learner.pixels = lambda frames: views.append(sac.SAC.pixels(learner, frames)) or views[-1]
    grads, logs = gradients(learner, batch, True)
    nexts, nows = views[0].split(8), views[1].split(8)
    assert (len(nexts), len(nows)) == (3, 2) and not torch.equal(*nows) and not torch.equal(*nexts[:2])
    target = sum(learner.soft_target(batch, learner.agent.encoder(x), learner.target_code(x)) for x in nexts) / 3
    loss = sum(q_loss(learner, obs, batch.action, target) for obs in nows) / 2
    assert close(logs["qf_loss"], loss) and close(grads["critic"], gradient_of(loss, learner.players["critic"]))


def test_pad_trains_the_shared_layers_to_guess_the_action():
    learner = small(sac, algo="pad", augmentation="none")
    agent, batch = learner.agent, batch_for(sac, learner)
    grads, logs = gradients(learner, batch, True)
    codes = [agent.branch(agent.encoder.early(obs / 255)) for obs in (batch.obs, batch.next_obs)]
    loss = ((agent.inverse(torch.cat(codes, 1)) - batch.action) ** 2).mean()
    assert close(logs["inverse_dynamics"], loss)
    assert close(grads["inverse"], gradient_of(loss, learner.players["inverse"]))
    assert grads["inverse"][: count(agent.encoder.early)].norm() > 0
    assert len(sac.Encoder(sac.make_args(algo="pad"), 9).early) == 2 * 8


def test_pad_adapts_a_copy_by_one_adam_step_on_the_last_transition():
    learner = small(sac, algo="pad", augmentation="none")
    agent, frames = learner.agent, batch_for(sac, learner).obs
    expected, adaptation, before = copy.deepcopy(agent), sac.Adaptation(agent), flat(agent.parameters())
    action = adaptation.act(frames[:1].numpy())
    adaptation.act(frames[1:2].numpy())
    codes = expected.branch(expected.encoder.early(frames[:2] / 255))
    F.mse_loss(expected.inverse(codes.view(1, -1)), torch.tensor(action)).backward()
    torch.optim.Adam(expected.parameters(), 1e-3).step()
    assert close(flat(adaptation.agent.parameters()) - before, flat(expected.parameters()) - before, 0.01)
    assert torch.equal(flat(agent.parameters()), before)


def test_pad_starts_afresh_in_each_test_episode(monkeypatch):
    learner, starts = small(sac, algo="pad", env_id="toys:BoxSide-v0"), []
    agent = sac.InverseAgent(learner.args, (9, 25, 25), 1)
    act = sac.Adaptation.act

    def watched(self, frames):
        starts.append(torch.equal(flat(self.agent.parameters()), flat(agent.parameters())))
        return act(self, frames)

    monkeypatch.setattr(sac.Adaptation, "act", watched)
    sac.evaluate(agent, learner.args, "toys:BoxSide-v0", 2, 0)
    assert starts == ([True] * 2 + [False] * 6) * 2


def test_soda_predicts_the_momentum_code_of_a_clean_crop_from_an_overlay():
    learner = small(sac, algo="soda")
    batch = batch_for(sac, learner)
    grads, logs = gradients(learner, batch.obs, objective=learner.soda_losses)
    torch.manual_seed(2)
    crop, images = learner.pixels(batch.obs), learner.places.images[torch.randint(500, (8,))] / 255
    flat_map = learner.agent.encoder((crop + images.repeat(1, 3, 1, 1)) / 2).permute(0, 2, 3, 1).flatten(1)
    first, norm, last = learner.online[1][1], learner.online[3][0], learner.online[3][2]
    prediction = learner.predictor(last(norm(first(flat_map)).relu()))
    assert not set(learner.players["soda"]) & set(learner.critic.parameters())
    loss = (2 - 2 * F.cosine_similarity(prediction, learner.momentum(learner.pixels(batch.obs)))).mean() / 10
    assert close(logs["consistency"], loss) and close(grads["soda"], gradient_of(loss, learner.players["soda"]))

    plain, old = small(sac, preset="ear"), flat(learner.momentum.parameters())
    plain.load_state_dict(learner.state_dict(), strict=False)
    assert close(update(sac, learner, batch)["qf_loss"], update(sac, plain, batch)["qf_loss"])  # SAC sees no overlay
    assert not torch.equal(flat(learner.agent.encoder.parameters()), flat(plain.agent.encoder.parameters()))
    assert close(flat(learner.momentum.parameters()) - old, 0.005 * (flat(learner.online.parameters()) - old), 0.01)


@pytest.mark.parametrize("kind", ["conv", "overlay"])
def test_svea_mixes_clean_and_augmented_critic_losses_against_a_clean_target(kind):
    learner = small(sac, algo="svea", strong_augmentation=kind)
    batch = batch_for(sac, learner)
    grads, logs = gradients(learner, batch, True)
    torch.manual_seed(2)
    target, obs = learner.target(batch), learner.pixels(batch.obs)
    if kind == "conv":
        stacks = F.pad(obs, [1] * 4, mode="replicate").unflatten(1, (3, 3))
        strong = torch.stack([*map(F.conv2d, stacks, torch.randn(8, 3, 3, 3, 3))]).sigmoid().flatten(1, 2)
    else:
        strong = (obs + learner.places.images[torch.randint(500, (8,))].repeat(1, 3, 1, 1) / 255) / 2
    loss = (q_loss(learner, obs, batch.action, target) + q_loss(learner, strong, batch.action, target)) / 2
    assert close(logs["qf_loss"], loss) and close(grads["critic"], gradient_of(loss, learner.players["critic"]))
    clean = learner.losses_on(learner.agent.encoder(obs), batch.action, target, True)[0]["actor"]
    assert close(grads["actor"], gradient_of(clean, learner.players["actor"]))


def test_sada_trains_the_actor_on_both_views_but_judges_it_on_the_clean_one(monkeypatch):
    monkeypatch.setattr(sac.Policy, "sample", lambda self: (self.mean.tanh(), self.log_std.sum(1)))
    learner = small(sac, algo="sada")
    agent, batch = learner.agent, batch_for(sac, learner)
    grads, logs = gradients(learner, batch, True)
    torch.manual_seed(2)
    target, obs = learner.target(batch), learner.pixels(batch.obs)
    views = obs, sac.strong_view(obs, learner.places, learner.args)
    loss = sum(q_loss(learner, view, batch.action, target) for view in views) / 2
    assert close(logs["qf_loss"], loss) and close(grads["critic"], gradient_of(loss, learner.players["critic"]))
    code, alpha = learner.critic.project(agent.encoder(obs)), learner.log_alpha.exp()
    drawn = [agent.actor(agent.encoder(view)).sample() for view in views]
    loss = sum((alpha * log_prob - torch.min(*learner.critic(code, action))).mean() for action, log_prob in drawn) / 2
    assert close(logs["actor_loss"], loss) and close(grads["actor"], gradient_of(loss, agent.actor.parameters()))
    assert close(grads["alpha"], alpha * (2 - torch.cat([log_prob for _, log_prob in drawn]).mean()))


def test_a_rotation_is_opencvs_and_a_shift_repeats_the_border():
    obs = torch.rand(3, 4, 21, 21)
    torch.manual_seed(0)
    turned, moved = sac.rotate_and_shift(obs, 180, 0), sac.rotate_and_shift(obs, 0, 4)
    torch.manual_seed(0)
    for stack, actual, degrees in zip(obs, turned, 360 * torch.rand(3) - 180, strict=True):
        matrix = sac.cv2.getRotationMatrix2D((10, 10), float(degrees), 1)
        image = sac.cv2.warpAffine(
            stack.permute(1, 2, 0).numpy(), matrix, (21, 21), borderMode=sac.cv2.BORDER_REPLICATE
        )
        assert close(actual.permute(1, 2, 0), image, 0.02)
    windows = F.pad(obs, [4] * 4, mode="replicate").unfold(2, 21, 1).unfold(3, 21, 1)
    errors = (windows - moved[:, :, None, None]).abs().amax((1, 4, 5)).flatten(1)
    assert errors.amin(1).max() < 1e-4 and len(errors.argmin(1).unique()) == 3


def test_each_strong_augmentation_has_its_share_of_the_batch(monkeypatch):
    learner = small(sac, algo="sada", image_size=42)
    monkeypatch.setattr(sac, "random_convolution", lambda obs, _: obs + 1)
    monkeypatch.setattr(sac, "rotate_and_shift", lambda obs, degrees, reach: obs + degrees + reach)
    learner.places.blend = lambda obs: 2 * obs + 10
    marks = sac.strong_view(torch.zeros(12, 9, 42, 42), learner.places, learner.args)[:, 0, 0, 0]
    assert marks.tolist() == np.repeat([1, 10, 12, 180, 8, 188], 2).tolist()
    with pytest.raises(sac.RunError, match="no more than --batch-size"):
        sac.make_args(algo="sada", batch_size=5)


def test_madis_mask_is_trained_by_the_critics_loss_alone():
    learner = small(sac, algo="madi", mask_filters=4)
    agent, batch = learner.agent, batch_for(sac, learner)
    grads, logs = gradients(learner, batch, True)

    def dimmed(obs):
        return torch.cat([frame * agent.masker(frame) for frame in obs.split(3, dim=1)], dim=1)

    torch.manual_seed(2)
    after = dimmed(learner.pixels(batch.next_obs))
    target, obs = (
        learner.soft_target(batch, agent.encoder(after), learner.target_code(after)),
        learner.pixels(batch.obs),
    )
    overlaid = (obs + learner.places.images[torch.randint(500, (8,))].repeat(1, 3, 1, 1) / 255) / 2
    loss = sum(q_loss(learner, dimmed(view), batch.action, target) for view in (obs, overlaid)) / 2
    assert close(logs["qf_loss"], loss) and close(grads["critic"], gradient_of(loss, learner.players["critic"]))
    assert close(grads["critic"][-count(agent.masker) :], gradient_of(loss, agent.masker.parameters()))
    clean = learner.losses_on(agent.encoder(dimmed(obs)), batch.action, target, True)[0]["actor"]
    assert close(grads["actor"], gradient_of(clean, agent.actor.parameters()))
    assert close(agent.act(batch.obs.numpy()), agent.actor(agent.encoder(dimmed(batch.obs / 255))).mean.tanh())
    assert count(sac.DimmingAgent(sac.make_args(algo="madi"), (9, 84, 84), 1).masker) == 896 + 9248 + 289


def test_vai_transports_features_at_each_keypoint_in_turn():
    learner = small(sac, algo="vai", num_keypoints=3)
    net, pairs = learner.transporter, batch_for(sac, learner).frames[:, :2]
    grads, logs = gradients(learner, pairs, objective=learner.keypoint_losses)
    source, target = pairs[:, 0] / 255, pairs[:, 1] / 255
    moved, old, new = net.features(source).detach(), net.heatmaps(source).detach(), net.heatmaps(target)
    for k in range(3):
        moved = (1 - old[:, [k]]) * (1 - new[:, [k]]) * moved + new[:, [k]] * net.features(target)
    loss = F.mse_loss(net.decoder(moved)[..., :25, :25], target)
    assert close(logs["keypoints"], loss) and close(grads["keypoints"], gradient_of(loss, net.parameters()), 0.02)


def test_a_keypoint_sits_at_the_peak_of_its_map():
    net, maps = sac.Transporter(3, 1), torch.zeros(1, 1, 21, 21)
    maps[0, 0, 5, 12], net.keypoints = 1000, torch.nn.Identity()
    heatmap = net.heatmaps(maps)[0, 0]
    assert close(heatmap[5, 11:14], [np.exp(-1), 1, np.exp(-1)]) and close(heatmap[7, 12], np.exp(-4))


def test_a_keypoint_is_the_mean_of_one_softmax_over_all_cells():
    net, maps = sac.Transporter(3, 1), torch.zeros(1, 1, 21, 21)
    maps[0, 0, 4, 8] = maps[0, 0, 6, 16] = 20  # averaged over a row first, these would hardly stand out
    net.keypoints = torch.nn.Identity()
    assert close(net.heatmaps(maps)[0, 0, 5, 12], 1.0)


def test_vais_boxes_overwrite_each_frame_on_its_own():
    torch.manual_seed(0)
    frames = sac.paint_boxes(torch.full((20, 3, 12, 12), 2.0), torch.tensor([3.0]))
    assert ((frames < 1).sum((2, 3)) == 9).all() and all(len(frame.unique()) == 4 for frame in frames)
    learner = small(sac, algo="vai")
    covered = torch.stack([learner.boxes(torch.full((1, 2, 3, 84, 84), 2.0))[0, :, 0] < 1 for _ in range(200)])
    shares = np.diff([0, *(0.5 + 0.5 * torch.erf(torch.arange(2, 6) / 8**0.5)), 1])  # of int(N(0, 2)) within 1 to 5
    assert close(covered.sum((2, 3)).float().mean(), 15 * shares @ np.arange(1, 6) ** 2, 0.1)
    assert not torch.equal(covered[:, 0], covered[:, 1])


def test_vais_gate_lets_at_least_half_through():
    assert sac.MaskNetwork(3).gate(torch.randn(4, 16, 8, 8)).min() == 0.5


def test_madis_masker_treats_a_stack_as_its_single_frames():
    agent, obs = small(sac, algo="madi", mask_filters=4).agent, torch.rand(2, 9, 21, 21)
    masks = frames = obs.view(6, 3, 21, 21)
    for layer in agent.masker:
        masks = F.conv2d(masks, layer.weight, layer.bias, padding=1) if hasattr(layer, "weight") else layer(masks)
    both = agent.masked(obs), (frames * masks).view_as(obs)
    assert close(*both, 1e-5) and close(*(gradient_of(x.square().sum(), agent.masker.parameters()) for x in both))


def test_vais_mask_learns_the_keypoints_foreground_under_any_background():
    learner = small(sac, algo="vai", mask_threshold=0.02)
    pairs, net, mask = batch_for(sac, learner).frames[:, :2], learner.transporter, learner.agent.mask
    grads, logs = gradients(learner, pairs, objective=learner.mask_losses)
    frames = pairs[:, 1] / 255
    gated = net.features(frames) * net.heatmaps(frames, 0.25).max(1, keepdim=True).values
    label = (net.decoder(gated) - net.decoder(0 * gated[:1]) > 0.02).any(1, keepdim=True)[..., :25, :25]
    assert 0 < label.float().mean() < 1 and (label == logs["labels"]).float().mean() > 0.999
    label, change = logs["labels"].bool(), (logs["disguised"] - frames).abs().mean(1, keepdim=True)
    assert change[label].mean() < 0.3 * change[~label].mean()
    guess, features = mask(logs["disguised"])
    loss = torch.where(label, 15 * (1 - guess) ** 2, guess**2).mean()
    loss = loss + F.mse_loss(features, mask.features(frames * label).detach()) / 2
    assert close(logs["mask"], loss) and close(grads["mask"], gradient_of(loss, mask.parameters()), 0.01)


def test_vais_policy_sees_only_what_the_frozen_mask_lets_through():
    learner = small(sac, algo="vai")
    learner.updates, batch, before = 0, batch_for(sac, learner), copy.deepcopy(learner.agent.mask.state_dict())
    update(sac, learner, batch)
    assert same(learner.agent.mask.state_dict(), before)
    learner.agent.mask.decoder[-2][1].bias.data.fill_(-1e3)  # now it lets nothing through
    assert np.ptp(learner.agent.act(batch.obs.numpy()), axis=0).max() < 1e-6
    other = batch._replace(frames=255 - batch.frames)
    assert torch.equal(gradients(learner, batch, True)[0]["critic"], gradients(learner, other, True)[0]["critic"])


@pytest.mark.parametrize("algo", sac.ALGORITHMS)
def test_each_resumes_on_the_real_task_as_if_never_stopped(algo, tmp_path):
    flags = (
        TINY_CONTROL
        + f"--algo {algo} --action-repeat 8 "
        + {"vai": TINY_VAI, "soda": "--aux-batch-size 8 "}.get(algo, "")
    )
    whole = train(sac, flags + "--total-timesteps 16", tmp_path / "whole")
    train(sac, flags + "--total-timesteps 12", tmp_path / "parts")
    assert train(sac, "--resume --total-timesteps 16", tmp_path / "parts")["eval"] == whole["eval"]
    assert same(weights(sac, tmp_path / "whole"), weights(sac, tmp_path / "parts"))
    assert (whole["data"]["training"] or {}).get("stand_in") == (
        True if algo in ("soda", "vai", "sada", "madi") else None
    )


def test_vai_resumes_inside_each_stage_and_shows_its_masks(tmp_path, monkeypatch):
    flags = TINY_CONTROL + TINY_VAI + "--algo vai --total-timesteps 12"
    train(sac, flags, tmp_path / "whole")
    log = sac.VAI.log

    def stop_midway(self, run, logs):
        log(self, run, logs)
        sac.STOP_SIGNALS.extend([15] * (self.updates in (-5, -2, 3)))

    monkeypatch.setattr(sac.VAI, "log", stop_midway)
    for part in flags, "--resume", "--resume":
        with pytest.raises(SystemExit, match="143"):
            train(sac, part, tmp_path / "parts")
    train(sac, "--resume", tmp_path / "parts")
    assert same(weights(sac, tmp_path / "whole"), weights(sac, tmp_path / "parts"))
    assert "vai/masks" in EventAccumulator(str(tmp_path / "parts")).Reload().Tags()["images"]


def test_overlays_come_from_the_users_folder_and_cannot_change_midway(tmp_path):
    (folder := tmp_path / "my data/Places/train/é").mkdir(parents=True)
    sac.iio.imwrite(folder / "1.PNG", np.full((30, 40, 3), (255, 0, 0), np.uint8), extension=".png")
    learner = small(sac, algo="soda", data_dir=str(tmp_path / "my data"))
    assert learner.load_data()["stand_in"] is False
    assert learner.places.blend(torch.zeros(1, 9, 21, 21))[0, :, 0, 0].tolist() == [0.5, 0, 0] * 3
    with pytest.raises(sac.RunError, match="other overlay images"):
        small(sac, algo="soda").load_state_dict(learner.state_dict())
