"""The analyses, on tiny real runs of the real simulators."""

import itertools
import re
import runpy
import shutil
import sys

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import pytest
import torch

import ppo_procgen_baselines
import ppo_procgen_sar
import sac_dmc_ear
from benchmark import analysis, augmentations, factorization, gallery, gradcam, ratio, reconstruct, tsne
from benchmark.watch import AGENTS

NAME = r"_$\bad{$ é"  # not valid mathtext
PPO = "--num-envs 2 --num-steps 16 --num-minibatches 2 --total-timesteps 32 --eval-episodes 1 --eval-suites test"
EAR = (
    "--env-id cartpole-swingup --image-size 24 --num-convs 2 --hidden-dim 32 --batch-size 8 --learning-starts 10"
    " --episode-length 80 --fast-render --total-timesteps 12 --eval-suites clean --eval-episodes 1"
)
QUICK = ["--episodes", "3", "--steps", "20"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analyses") / "my rüns"
    common = ["--no-cuda", "--no-compile", "--run-dir"]
    ppo_procgen_sar.main([*PPO.split(), "--exp-name", NAME, *common, str(folder / "sar")])
    ppo_procgen_baselines.main([*PPO.split(), "--seed", "2", *common, str(folder / "ppo")])
    sac_dmc_ear.main([*EAR.split(), *common, str(folder / "ear")])
    return folder


@pytest.fixture(scope="module")
def sar(runs):
    return analysis.load_run(runs / "sar", "ppo_")


@pytest.fixture(scope="module")
def frames(sar):
    episodes = analysis.play(sar.agent, sar.settings, "test", count=4, steps=20, seed=1)
    return np.concatenate([episode.frames for episode in episodes])


def images(figure):
    return [np.asarray(axes.images[0].get_array()) for axes in figure.axes if axes.images]


def badges(figure):
    return [any(text.get_text() == "stand-in" for text in axes.texts) for axes in figure.axes]


def altered(source, target, **settings):
    checkpoint = torch.load(source / "checkpoint.pt")
    target.mkdir()
    torch.save(checkpoint | {"args": checkpoint["args"] | settings}, target / "checkpoint.pt")


def test_episodes_keep_to_their_side_of_the_split_and_stop_at_their_end(sar):
    seen, unseen = (analysis.play(sar.agent, sar.settings, suite, 3, 2, seed=1) for suite in ("train", "test"))
    assert max(episode.level for episode in seen) < 200 <= min(episode.level for episode in unseen)
    assert [len(episode.frames) for episode in seen] == [2, 2, 2]

    class Still:
        def act(self, frames):
            return np.full(len(frames), 4)

    (episode,) = analysis.play(Still(), sar.settings, "test", 1, 2000, seed=1)
    envs = ppo_procgen_sar.make_envs(sar.settings, "test", 1, ppo_procgen_sar.derive_seed(1, "test", 0))
    envs.reset()
    assert len(episode.frames) == next(t for t in itertools.count(1) if envs.step(np.array([4])).done[0])
    envs.close()


@pytest.mark.parametrize(("layer", "target"), [("block3", "action"), ("block2", "action"), ("block3", "value")])
def test_grad_cam_agrees_with_finite_differences(runs, frames, layer, target):
    """A channel's mean gradient is the score's slope when the whole channel is raised, over its area."""
    agent, frames = analysis.load_run(runs / "sar", "ppo_").agent, frames[9::20]
    cams = gradcam.grad_cam(agent, frames, layer, target).numpy()
    assert cams.any()

    agent.double()
    for frame, cam in zip(frames, cams, strict=True):
        z = agent.early(torch.tensor(frame / 255).permute(2, 0, 1)[None])
        maps, rest = (z, agent.late) if layer == "block2" else (agent.late[0](z).relu(), agent.late[2:])
        action = agent.actor(rest(maps)).argmax()
        nudges = 1e-7 * torch.eye(32, dtype=torch.double)[:, :, None, None]
        hidden = rest(torch.cat([maps + nudges, maps - nudges]))
        scores = agent.critic(hidden)[:, 0] if target == "value" else agent.actor(hidden).softmax(1)[:, action].log()
        weights = (scores[:32] - scores[32:]) / 2e-7 / maps[0, 0].numel()
        signed = np.einsum("k,khw->hw", weights.numpy(), maps[0].numpy())
        np.testing.assert_allclose(cam, signed.clip(0), atol=1e-3 * np.abs(signed).max())


def test_the_overlay_is_red_where_the_map_peaks_and_says_when_it_is_empty():
    frame, cam = np.zeros((64, 64, 3), np.uint8), torch.zeros(8, 8)
    assert gradcam.overlay(frame, cam).title == "no positive evidence"
    cam[1, 6] = 1e-6
    red, _, blue = gradcam.overlay(frame, cam).image.transpose(2, 0, 1)
    assert red[12, 52] > blue[12, 52] and red[52, 12] < blue[52, 12]


def test_every_agent_is_explained_on_the_first_ones_frames(runs):
    figure = gradcam.draw(gradcam.Args((runs / "sar", runs / "ppo"), episodes=2, steps=10))
    shown = images(figure)
    assert len(shown) == 6 and figure.texts[1].get_text().startswith(NAME)
    for name, row in (("sar", shown[2:4]), ("ppo", shown[4:])):
        cams = gradcam.grad_cam(analysis.load_run(runs / name, "ppo_").agent, np.stack(shown[:2]), "block3", "action")
        np.testing.assert_allclose(row[1], gradcam.overlay(shown[1], cams[1]).image)


def test_the_decoder_learns_from_features_and_leaves_the_agent_alone(sar, frames):
    before = [parameter.clone() for parameter in sar.agent.parameters()]
    seen, unseen = frames[::2], frames[1::2]
    rebuilt = reconstruct.rebuild(sar, seen, unseen, reconstruct.Args((), updates=120, batch_size=4))
    assert np.mean((rebuilt - unseen / 255) ** 2) < 0.7 * np.mean((seen.mean(0) / 255 - unseen / 255) ** 2)
    assert all(map(torch.equal, before, sar.agent.parameters()))


@pytest.mark.parametrize("layer", ["block2", "block3", "embedding"])
@pytest.mark.parametrize("shape", [(64, 64, 3), (21, 50, 1)])
def test_the_decoder_gives_back_the_shape_of_a_frame(layer, shape):
    codes = analysis.features(ppo_procgen_sar.Agent(shape, 2), np.ones((2, *shape), np.uint8), layer)
    assert reconstruct.Decoder(codes, shape)(codes).shape == (2, *shape)


def test_pairs_never_span_two_episodes():
    """Two walks along a line, at 1 and 3 a step, far from each other."""
    points = np.array([0, 1, 2, 3, 100, 103, 106])[:, None] * [[0.6, 0.8]]
    episode = np.array([0, 0, 0, 0, 1, 1, 1])
    found = tsne.measures(points, episode, episode, gaps=(1, 2))
    assert found["1 frames apart"] == pytest.approx((1 + 1 + 1 + 3 + 3) / 5)
    assert found["2 frames apart"] == pytest.approx((2 + 2 + 6) / 3)
    distances = [np.linalg.norm(a - b) for a, b in itertools.combinations(points, 2)]
    assert found["any two frames"] == pytest.approx(np.mean(distances))
    assert found["silhouette by level"] > 0.9


def test_tsne_reports_the_distances_of_the_points_that_it_draws(runs, capsys):
    figure = tsne.draw(tsne.Args((runs / "sar",), episodes=3, steps=20, perplexity=5))
    levels = [line.get_xydata() for line in figure.axes[0].lines if line.get_label().isdigit()]
    assert [len(points) for points in levels] == [20, 20, 20] and len(images(figure)) == 6
    printed = float(re.search(r"^15 frames apart +(\S+)", capsys.readouterr().out, re.M)[1])
    assert printed == pytest.approx(np.mean([np.linalg.norm(p[15:] - p[:-15], axis=1) for p in levels]), abs=1e-3)


def test_the_gallery_labels_stand_ins_and_only_those(tmp_path):
    (tmp_path / "video_easy").mkdir()
    iio.imwrite(tmp_path / "video_easy" / "red.png", np.full((8, 8, 3), (255, 0, 0), np.uint8))
    suites = "clean", "video_easy", "video_hard"
    figure = gallery.draw(gallery.Args(("walker-walk",), suites, image_size=48, data_dir=tmp_path))
    assert badges(figure) == [False, False, True]
    clean, easy, _ = images(figure)
    assert (easy[0] == (255, 0, 0)).all()
    body = clean[..., 0] > 200
    assert body.any() and np.median(np.abs(easy[body].astype(int) - clean[body])) < 5  # the same pose
    assert badges(gallery.draw(gallery.Args(("DrawerClose",), ("grid", "Wood")))) == [False, True]


def test_several_episodes_give_each_suite_a_row():
    figure = gallery.draw(gallery.Args(("jumper",), episodes=2))
    assert [text.get_text() for text in figure.texts[:2]] == ["jumper\ntrain", "jumper\ntest"]
    assert len({image.tobytes() for image in images(figure)}) == 4


@pytest.mark.parametrize(("task", "stand_ins"), [("coinrun", []), ("cartpole-balance", ["overlay"])])
def test_every_augmentation_changes_the_frames(task, stand_ins):
    torch.manual_seed(0)
    figure = augmentations.draw(augmentations.Args(task, episodes=4))
    shown, count = images(figure), len(figure.axes) // 4
    assert count > 5 and all(image.any() for image in shown[:count:3])
    for column in range(1, count):
        assert not np.array_equal(shown[column::count], shown[::count])
    assert [axes.get_title() for axes in itertools.compress(figure.axes[:count], badges(figure))] == stand_ins


def test_a_replayed_episode_has_the_same_states(runs):
    run = analysis.load_run(runs / "ear", "sac_dmc_ear")
    (first, other, again), stand_ins = factorization.same_states(run, ["clean", "video_easy", "clean"], 99, seed=1)
    assert len(first) == 80 // 8 + 1 and stand_ins == [False, True, False]
    assert np.array_equal(first, again) and not np.array_equal(first, other) and not np.array_equal(first[0], first[-1])


def test_the_change_is_relative_to_that_between_states():
    clean = torch.randn(6, 2, 3, 3)
    between_states = torch.pdist(clean.flatten(1)).square().mean().sqrt().item()
    features = torch.stack([clean, clean + 2])
    for scale in (1, 1e-3):
        changes = factorization.relative_change(scale * features).tolist()
        assert changes == pytest.approx([0, 2 * 18**0.5 / between_states], rel=1e-4)


def test_a_silent_block_puts_everything_in_the_specific_part(runs, tmp_path):
    checkpoint = torch.load(runs / "ear" / "checkpoint.pt")
    for name, tensor in checkpoint["state"]["learner"].items():
        if name.startswith("agent.encoder.fac."):
            tensor.zero_()
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    figure = factorization.draw(factorization.Args(tmp_path, ("video_easy",), steps=3))
    _, _, _, whole, _, agnostic, _, specific = images(figure)
    assert np.ptp(agnostic) == 0 < np.ptp(whole) and np.array_equal(specific, whole)
    assert badges(figure) == [False, True] + [False] * 6


@pytest.mark.parametrize(
    ("tool", "flags"),
    [
        (tsne, ["--runs", "~/sar", "~/ppo", *QUICK]),
        (reconstruct, ["--runs", "~/sar", "~/ppo", *QUICK, "--updates", "2", "--train-episodes", "2"]),
        (factorization, ["--run-dir", "~/ear", "--steps", "2", "--suites", "color_hard"]),
    ],
)
def test_paths_and_names_work_as_typed(runs, monkeypatch, tool, flags):
    monkeypatch.setenv("HOME", str(runs))
    tool.main([*flags, "--out", f"~/new földer/{tool.__name__}.png"])
    assert iio.imread(runs / "new földer" / f"{tool.__name__}.png")[..., :3].std() > 20


class Dimmer(gym.Env):
    """A grey screen that is not square, and goes dark in four steps."""

    observation_space, action_space = gym.spaces.Box(0, 255, (12, 20), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.light = 200
        return np.full((12, 20), self.light, np.uint8), {}

    def step(self, action):
        self.light -= 50
        return np.full((12, 20), self.light, np.uint8), float(action), self.light == 0, False, {}


def test_a_gymnasium_run_has_pictures_but_no_levels(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Dimmer-v0", gym.envs.registration.EnvSpec("Dimmer-v0", Dimmer))
    flags = PPO.replace("--eval-suites test", "--env-id Dimmer-v0 --no-cuda --no-compile").split()
    ppo_procgen_baselines.main([*flags, "--run-dir", str(tmp_path)])
    frame, cam = images(gradcam.draw(gradcam.Args((tmp_path,), episodes=1)))
    assert (frame == 100).all() and cam.shape == (12, 20, 3)
    shown = images(reconstruct.draw(reconstruct.Args((tmp_path,), episodes=1, train_episodes=1, updates=1)))
    assert [image.mean() for image in shown[:3]] == [200, 150, 100] and shown[-1].shape == (12, 20, 3)
    with pytest.raises(SystemExit, match="Dimmer-v0 has none"):
        tsne.main(["--runs", str(tmp_path), "--out", str(tmp_path / "a.png")])


def test_the_command_line_repeats_its_picture(runs, tmp_path, monkeypatch):
    flags = ["--runs", str(runs / "sar"), *QUICK, "--out"]
    monkeypatch.setattr(sys, "argv", ["gradcam", *flags, str(tmp_path / "a.png")])
    monkeypatch.delitem(sys.modules, gradcam.__name__)
    runpy.run_module(gradcam.__name__, run_name="__main__")
    gradcam.main([*flags, str(tmp_path / "b.png")])
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


@pytest.fixture(scope="module")
def bad_runs(runs):
    altered(runs / "ppo", runs / "jumper", env_id="jumper")
    altered(runs / "ppo", runs / "fewer", num_levels=5)
    altered(runs / "ear", runs / "unfit", num_filters=8)
    shutil.copytree(runs / "ppo", runs / "cut")
    (runs / "cut" / "checkpoint.pt").write_bytes((runs / "ppo" / "checkpoint.pt").read_bytes()[:5000])
    plain = "--no-factorize --sep-coef 0 --recon-coef 0 --no-cuda --no-compile"
    sac_dmc_ear.main([*EAR.split(), *plain.split(), "--run-dir", str(runs / "plain")])
    return runs


@pytest.mark.parametrize(
    ("tool", "flags", "cause"),
    [
        (gradcam, "--runs missing", "no checkpoint in missing"),
        (gradcam, "--runs", "--runs needs at least one"),
        (gradcam, "--runs ear", "ear is a run of sac_dmc_ear.py"),
        (gradcam, "--runs sar cut", "checkpoint.pt is damaged"),
        (gradcam, "--runs sar jumper", "sar has starpilot, jumper has jumper"),
        (gradcam, "--runs sar --out a.txt", "must be a file that ends in"),
        (reconstruct, "--runs sar fewer", "share their --num-levels"),
        (reconstruct, "--runs sar --updates 0", "--updates must be above 0"),
        (reconstruct, "--runs sar --steps 2 --train-episodes 10000000000", "lower --train-episodes"),
        (tsne, "--runs sar --steps 10", "--gaps must be above 0 and below 10"),
        (tsne, "--runs sar --steps 20 --episodes 1", "has 20 frames of 1"),
        (factorization, "--run-dir sar", "needs one of sac_dmc_ear.py"),
        (factorization, "--run-dir plain", "--no-factorize"),
        (factorization, "--run-dir unfit", "the checkpoint does not fit"),
        (factorization, "--run-dir ear --steps 1 --suites foggy", "unknown suite 'foggy'"),
        (gallery, "--tasks starpilt", "Did you mean starpilot"),
        (gallery, "--tasks DrawerOpen --suites Glass", "unknown texture 'Glass'"),
        (gallery, "--tasks walker-walk --data-dir missing", "--data-dir missing"),
        (augmentations, "--only blur", "unknown augmentation 'blur'"),
    ],
)
def test_bad_input_is_named(bad_runs, monkeypatch, tool, flags, cause):
    monkeypatch.chdir(bad_runs)
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(cause)}"):
        tool.main(flags.split())
    assert not list(bad_runs.glob("reports/*"))


def test_only_style_mixing_moves_the_ratio_before_a_step(capsys):
    ratio.main(["--run-dir", str(AGENTS / "ppo"), "--steps", "4"])
    without, mixed = (re.findall(r"-?\d\.\d+", line) for line in capsys.readouterr().out.splitlines()[-2:])
    assert without[:2] == ["0.0000", "0.0000"] and float(mixed[1]) > 0
