from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY_CONTROL, OneBatch, batch_for, close, count, flat, gradient_of, gradients, small, train, update
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sac_dmc_baselines as baselines
import sac_dmc_ear as ear

NOTHING = {"sep_coef": 0.0, "recon_coef": 0.0, "ess_coef": 0.0, "inverse_coef": 0.0}


def test_size_is_table_1():
    agent = ear.Agent(ear.make_args(), (9, 100, 100), 1), ear.FactorizingAgent(ear.make_args(), (9, 100, 100), 1)
    assert [round(count(each) / 2**20, 2) for each in agent] == [2.54, 2.55]


@pytest.mark.parametrize(
    "flags, weight",
    [
        ("", 1),
        ("--recon-coef 0", 1),
        ("--variant paper", 0),
        ("--variant paper --inverse-coef 2", 2),
        ("--sep-coef 0 --recon-coef 0 --ess-coef 0", 0),
        ("--recipe", 0),
    ],
)
def test_the_inverse_dynamics_loss_comes_with_ears_own_unless_the_variant_is_the_papers(flags, weight):
    assert ear.parse_args(flags.split()).inverse_coef == weight


def cosine(a, b):
    return (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))


@pytest.mark.parametrize(
    "coef, term, on",
    [
        ("sep_coef", "separation", "eaf"),
        ("recon_coef", "reconstruction", "eaf"),
        ("recon_coef", "reconstruction", "code"),
        ("inverse_coef", "inverse_dynamics", "eaf"),
        ("consistency_coef", "consistency", "eaf"),
        *[("ess_coef", "state_shift", on) for on in ("eaf", "base", "esf")],
    ],
)
def test_each_loss_and_its_route_are_equations_1_to_6(coef, term, on):
    variant, on = ("code", "eaf") if on == "code" else ("paper", on)
    learner = small(ear, **NOTHING | {coef: 30.0}, ess_on=on, dropout=0.0, variant=variant)
    batch, encoder, project = batch_for(ear, learner), learner.agent.encoder, learner.critic.project
    grads, logs = gradients(learner, batch, False)

    torch.manual_seed(2)
    pair, opposite, weak = learner.views(batch.frames)
    f = encoder.late(encoder.early(pair))
    eaf_t, eaf_next = encoder.fac(f).split(8)
    esf_t, esf_next = f[:8] - eaf_t, f[8:] - eaf_next
    with torch.no_grad():
        momentum = {"base": learner.target_encoder.late(learner.target_encoder.early(weak))}
        momentum["eaf"] = learner.target_encoder.fac(momentum["base"])
        momentum["esf"] = momentum["base"] - momentum["eaf"]
    if term == "separation":
        loss = cosine(F.adaptive_avg_pool2d(eaf_t, 1).flatten(1), F.adaptive_avg_pool2d(esf_t, 1).flatten(1)).abs()
    elif variant == "code":  # the release's six terms
        other_t, other_next = encoder.fac(encoder.late(encoder.early(opposite))).split(8)
        loss = (eaf_t + esf_next - other_t) ** 2 + (eaf_next + esf_t - other_next) ** 2
        for own, other in (eaf_t, other_t), (eaf_next, other_next), (esf_t, other_t), (esf_next, other_next):
            loss = loss + 0.1 * (own - other) ** 2
    elif term == "reconstruction":
        other_t, other_next = encoder.late(encoder.early(opposite)).split(8)
        loss = (eaf_t + esf_next - other_t) ** 2 + (eaf_next + esf_t - other_next) ** 2
    elif term == "consistency":
        loss = (torch.cat([eaf_t, eaf_next]) - encoder.fac(encoder.late(encoder.early(opposite)))) ** 2
    elif term == "state_shift":
        predicted = learner.acp({"eaf": eaf_t, "base": f[:8], "esf": esf_t}[on], batch.action)
        loss = -cosine(learner.predictor(project(predicted)), learner.target_critic.project(momentum[on]))
    else:
        loss = (learner.inverse(torch.cat([project(eaf_t), project(eaf_next)], 1)) - batch.action) ** 2
    target = learner.soft_target(batch, eaf_next, learner.target_critic.project(momentum["eaf"]))
    l_rl = sum(F.mse_loss(q, target) for q in learner.critic(project(eaf_t), batch.action))

    assert close(logs[term], loss.mean()) and close(logs["qf_loss"], l_rl)
    players = learner.players["critic"]
    assert close(grads["critic"] - gradient_of(l_rl, players), gradient_of(30 * loss.mean(), players))
    assert gradient_of(loss.mean(), encoder.early.parameters()).norm() > 0
    assert (gradient_of(loss.mean(), encoder.fac.parameters()).norm() > 0) == (on != "base")


def test_a_residual_block_starts_with_almost_all_of_the_feature_in_the_eaf():
    torch.manual_seed(0)
    encoder = ear.FactorizingEncoder(ear.make_args(preset="sar", residual_block=True, dropout=0.0), 9)
    parts = encoder.factorize(torch.rand(8, 9, 21, 21))
    assert close(parts["esf"].std(), 0.01, 0.05) and close(parts["eaf"], parts["base"], 0.2)


def recipe(*kinds):
    return small(ear, recipe=True, augmentation="none", strong_augs=kinds)


def test_the_student_imitates_the_agent_and_leaves_it_plain_sac(monkeypatch):
    for script in ear, baselines:
        monkeypatch.setattr(script.Policy, "sample", lambda self: (self.mean.tanh(), self.log_std.sum(1)))
    learner, sac = recipe("jitter_overlay", "rotate"), small(baselines)
    assert not sac.load_state_dict(learner.state_dict(), strict=False).missing_keys
    student, batch = learner.agent.student, batch_for(ear, learner)
    (grads, logs), theirs = gradients(learner, batch, True), gradients(sac, batch, True)[0]
    torch.manual_seed(2)
    guess = student.actor(student.encoder(learner.student_view(batch.obs / 255))).mean.tanh()
    loss = ((guess - torch.tensor(sac.agent.act(batch.obs.numpy()))) ** 2).mean()
    assert close(logs["imitation"], loss) and close(grads.pop("student"), gradient_of(loss, student.parameters()))
    assert grads.keys() == theirs.keys() and all(close(grads[player], theirs[player]) for player in theirs)


def test_the_student_acts_in_tests_and_the_agent_explores(monkeypatch):
    monkeypatch.setattr(ear.Policy, "sample", lambda self: (self.mean.tanh(), None))
    learner = recipe("none")
    agent, frames = learner.agent, batch_for(ear, learner).obs
    own, students = (each.actor(each.encoder(frames / 255)).mean.tanh() for each in (agent, agent.student))
    assert close(agent.act(frames.numpy()), students) and close(agent.act(frames.numpy(), explore=True), own)
    assert not close(own, students)


def test_a_student_that_no_gradient_reaches_starts_again_and_a_live_one_does_not(capsys):
    learner = recipe("none")
    student, replay = learner.agent.student, OneBatch(batch_for(ear, learner))
    frames = batch_for(ear, learner).obs.numpy()
    for _ in range(20):
        learner.update(replay)
    before = flat(learner.parameters()).clone()
    learner.restart_dead_student()
    assert torch.equal(before, flat(learner.parameters())) and not capsys.readouterr().out

    torch.nn.init.constant_(student.actor.head[0].bias, -100)  # which closes the first hidden layer
    for _ in range(480):
        learner.update(replay)
    assert np.ptp(student.act(frames), axis=0).max() < 1e-6
    learner.update(replay)
    assert "Update 500: no gradient" in capsys.readouterr().out and np.ptp(student.act(frames), axis=0).min() > 1e-3
    states = learner.optimizers["student"].state.values()
    assert len(states) == len(learner.players["student"])
    assert all(state["step"] == 1 and state["exp_avg"].any() for state in states)


def test_each_share_of_the_students_batch_gets_its_own_augmentation():
    obs = torch.tensor([0.2, 0.3, 0.4]).repeat(3)[None, :, None, None].expand(8, 9, 21, 21)
    plain, jittered, overlaid, both = recipe("none", "jitter", "overlay", "jitter_overlay").student_view(obs).split(2)
    assert torch.equal(plain, obs[:2]) and not close(jittered, obs[:2], 0.05)
    assert torch.allclose(jittered, jittered[:, :3, :1, :1].repeat(1, 3, 21, 21))  # one colour for a whole stack
    assert all(part.std((2, 3)).min() > 0.005 for part in (overlaid, both))


def test_pasting_keeps_the_body_with_its_still_parts_and_replaces_the_room(tmp_path):
    learner = small(ear, recipe=True, augmentation="none", strong_augs=("none", "paste"), run_dir=str(tmp_path))
    replay = ear.Replay(learner.args, ((9, 21, 21), 2), learner.device)
    room = torch.tensor([20, 50, 80], dtype=torch.uint8)[:, None, None].repeat(1, 21, 21)
    room[:, 15:] += 70  # the floor
    for age in range(21):  # a bright column crosses the room, a faint one follows it, and a hinge stays
        frame = room.clone()
        frame[:, :, age - 1] += 30
        frame[0, :, age] = frame[0, 5:7, 5:7] = 255
        replay.append(frame.numpy(), [0.0] * 4, age)
    learner.update(replay)
    assert torch.equal(learner.background, room)

    obs = replay.sample(1).obs.expand(64, -1, -1, -1)
    plain, pasted = learner.pasted(obs).chunk(2)
    kept = (pasted == obs[0]).all(0).unflatten(0, (3, 3))
    assert torch.equal(plain, obs[:32])
    assert torch.equal(kept, (obs[0, ::3] == 255)[:, None].expand_as(kept))


def test_scenes_have_noise_and_up_to_25_flat_rectangles():
    torch.manual_seed(0)
    scenes = ear.random_scenes(200, 3, 48, torch.device("cpu"))
    flat_colors = [(scene.flatten(1).unique(dim=1, return_counts=True)[1] > 25).sum() for scene in scenes]
    assert min(flat_colors) == 0 and 8 < max(flat_colors) <= 25
    assert scenes.min() >= 0 and scenes.max() <= 1 and close(scenes.mean(), 0.5, 0.05)


def test_videos_range_from_still_to_changing_and_from_grey_to_colourful():
    torch.manual_seed(0)
    videos = ear.random_videos(200, 2, 3, 24, torch.device("cpu"))
    for amount in videos.diff(dim=1).abs().mean((1, 2, 3, 4)), videos.std(2).mean((1, 2, 3)):
        assert amount.min() < 0.01 < 0.12 < amount.max()


def test_the_cpus_dropout_is_fair_and_independent():
    torch.manual_seed(0)
    x = torch.ones(101, 7, 13, 13).contiguous(memory_format=torch.channels_last)
    dropped = ear.Dropout(0.5)(x)
    coins = (dropped - 1).permute(0, 2, 3, 1).flatten()[: x.numel() // 8 * 8].view(-1, 8)  # each row is one draw
    assert dropped.unique().tolist() == [0, 2] and coins.mean(0).abs().max() < 0.03
    assert torch.allclose(coins.T @ coins / len(coins), torch.eye(8), atol=0.03)
    assert torch.equal(ear.Dropout(0.5).eval()(x), x) and close(ear.Dropout(0.2)(x).max(), 1.25)


def test_the_predictor_depends_on_the_action():
    acp, features = small(ear).acp.eval(), torch.rand(2, 8, 6, 6)
    assert not close(acp(features, torch.ones(2, 2)), acp(features, -torch.ones(2, 2)))


def test_each_augmentation_is_one_environment_for_both_steps():
    """If nothing moves, then A₁(o_t) is A₁(o_t+1), whatever the crop, and unlike A₂ of either."""
    learner = small(ear)
    still = batch_for(ear, learner).frames[:, :1].expand(-1, 4, -1, -1, -1)
    pair, opposite, _ = learner.views(still)
    assert torch.equal(pair[:8], opposite[8:]) and torch.equal(pair[8:], opposite[:8])
    assert torch.equal(pair[:, :3], pair[:, 6:]) and (pair[:8] != pair[8:]).flatten(1).any(1).all()


def test_views_keep_time_in_order_and_the_momentum_encoders_is_weaker():
    learner = small(ear, augmentation="none")
    batch = batch_for(ear, learner, 200)
    pair, opposite, weak = learner.views(batch.frames)
    clean = torch.cat([batch.obs, batch.next_obs]) / 255
    assert 0 < (weak - clean[200:]).abs().mean() < 0.4 * (pair - clean).abs().mean()
    learner.args.aug_strength = 0
    assert all(close(view, clean[-len(view) :]) for view in learner.views(batch.frames))


def test_boxes_are_squares_of_one_colour():
    torch.manual_seed(0)
    for frame in ear.add_boxes(torch.zeros(20, 2, 3, 12, 12), torch.full((20, 1), 3)):
        rows, columns = frame[0, 0].nonzero().T
        assert (len(rows), rows.max() - rows.min(), columns.max() - columns.min()) == (9, 2, 2)
        assert len(frame.unique()) == 4


def test_recolouring():
    frames, one, zero = 0.25 + 0.2 * torch.rand(1, 2, 3, 4, 4), torch.ones(1), torch.zeros(1)
    assert close(ear.recolor(frames, 2 * one, one, one, zero), 2 * frames)
    assert close(ear.recolor(frames, one, one / 2, one, zero), (frames + frames.mean()) / 2)
    assert close(ear.recolor(frames, one, one, zero, zero), frames.mean(2, keepdim=True).expand_as(frames))
    assert close(ear.recolor(frames, one, one, one, one / 3), frames.roll(1, 2))  # red to green to blue


@pytest.mark.parametrize("settings", [{}, {"augmentation": "none", "inverse_coef": 1e-20}], ids=["crop", "own path"])
def test_ear_without_its_parts_takes_sacs_step(settings):
    method = small(ear, **NOTHING | settings, factorize=False, aug_strength=0.0)
    baseline = small(baselines, preset="ear", augmentation=method.args.augmentation)
    baseline.load_state_dict(method.state_dict(), strict=False)
    before = flat(baseline.parameters())
    for seed in range(3):
        update(ear, method, batch_for(ear, method), seed)
        update(baselines, baseline, batch_for(baselines, baseline), seed)
    assert close(flat(method.parameters())[: len(before)] - before, flat(baseline.parameters()) - before)


def test_acting_is_deterministic_and_leaves_the_agent_alone():
    learner = small(ear)
    frames, before = batch_for(ear, learner).obs.numpy(), flat(learner.agent.buffers())
    assert np.allclose(learner.agent.act(frames)[:1], learner.agent.act(frames[:1]), atol=1e-5)
    assert torch.equal(flat(learner.agent.buffers()), before)
    update(ear, learner, batch_for(ear, learner))
    assert not torch.equal(flat(learner.agent.buffers()), before)


def test_before_rewards_come_the_printed_equations_collapse_the_code_and_the_default_does_not(tmp_path):
    flags = "--env-id finger-spin --action-repeat 4 --episode-length 100 --image-size 28 --frame-stack 2 --preset sar "
    flags += "--num-convs 3 --hidden-dim 64 --batch-size 16 --learning-starts 250 --total-timesteps 250 "
    spreads = []
    for name, variant in ("default", ""), ("printed", "--variant paper"):
        train(ear, TINY_CONTROL + flags + variant, tmp_path / name)
        (logged,) = EventAccumulator(str(tmp_path / name)).Reload().Scalars("charts/code_spread")
        spreads.append(logged.value)
    assert spreads[0] > 0.25 > 0.15 > spreads[1]


@pytest.mark.parametrize(
    "settings, constant, updates, warnings",
    [({}, True, 750, 1), ({}, False, 750, 0), ({}, True, 250, 0), (NOTHING, True, 750, 0)],
    ids=["collapsed", "healthy", "too early to tell", "no loss to blame"],
)
def test_a_collapse_is_named_once_with_its_cure_whatever_dropout_adds(
    settings, constant, updates, warnings, tmp_path, capsys
):
    learner = small(ear, **settings, run_dir=str(tmp_path))
    replay = ear.Replay(learner.args, ((9, 25, 25), 2), learner.device)
    for frames in batch_for(ear, learner, 40).obs.numpy():
        replay.append(frames, [0.0] * 4, age=0)
    with torch.no_grad():
        learner.agent.encoder.early[0].weight *= 0 if constant else 10
    ear.say_once.cache_clear()
    for learner.updates in updates, updates + 250:
        learner.log(mock.Mock(parts={"replay": replay}), {})
    assert capsys.readouterr().out.count("Start again with --variant code") == warnings
