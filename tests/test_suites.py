"""The test suites of both papers, on the real simulator. `test_copies.py` ties the method scripts to these."""

import itertools

import av
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from helpers import TINY_CONTROL, start

import sac_dmc_baselines as sac
import sac_dmc_ear
import sac_dmc_sar

SUITES = ["color_easy", "color_hard", "video_easy", "video_hard", "moderate", "distracting_static:0.2"]
SUITES += ["dmcgb_distracting:0.1", "camera:0.3", "color:0.3", "background:0.3", "rotate_hard", "shift_easy"]
SUITES += ["rotate_shift_easy", "color_video_hard"]
RED, BLUE = (255, 0, 0), (0, 0, 255)


def settings(script=sac, **given):
    return script.make_args(**{"image_size": 32, "num_convs": 3, "augmentation": "none", "fast_render": True} | given)


def play(suite, seeds=(0,), steps=3, script=sac, **given):
    """The frames, as (episode and step, H, W, 3), and the states and rewards, under fixed actions."""
    frames, physics, rng = [], [], np.random.default_rng(0)
    with script.make_env(settings(script, **given), suite) as env:
        for seed in seeds:
            frames.append(env.reset(seed=seed)[0][-3:])
            for _ in range(steps):
                obs, reward, *_ = env.step(rng.uniform(-1, 1, env.action_space.shape))
                frames.append(obs[-3:])
                physics.append([*env.unwrapped.physics.get_state(), reward])
    return np.array(frames, int).transpose(0, 2, 3, 1), physics


def write_frames(folder, colors, name="{}.png"):
    folder.mkdir(parents=True)
    for i, color in enumerate(colors):
        sac.iio.imwrite(folder / name.format(i), np.full((24, 32, 3), color, np.uint8))


def share(frames, color):
    return (np.abs(frames - color).max(-1) < 30).mean()


@pytest.mark.parametrize("suite", SUITES)
def test_a_distraction_changes_only_pixels_and_a_seed_fixes_it(suite):
    clean, physics = play("clean", [0, None, 0])
    frames, distracted_physics = play(suite, [0, None, 0])
    assert distracted_physics == physics
    assert (frames != clean).any(-1).mean((1, 2)).min() > 0.05
    assert np.array_equal(frames[0], frames[8]) and not np.array_equal(frames[0], frames[4])


@pytest.mark.parametrize(
    "script, suite", [(sac_dmc_sar, "hard"), (sac_dmc_ear, "color_hard"), (sac_dmc_ear, "video_hard")]
)
def test_a_suite_is_the_same_in_every_script(script, suite):
    assert np.array_equal(play(suite, script=script)[0], play(suite)[0])


@pytest.mark.parametrize(
    "ladder", [["camera:0", "camera:0.05", "camera:0.5"], ["color:0.1", "color:0.5"], ["color_easy", "color_hard"]]
)
def test_distractions_grow_with_intensity(ladder):
    clean = play("clean", range(5), 0)[0]
    assert all(a < b for a, b in itertools.pairwise(np.abs(play(s, range(5), 0)[0] - clean).mean() for s in ladder))


@pytest.mark.parametrize("suite, limit", [("rotate_easy", 90), ("rotate_hard", 180)])
def test_rotating_the_camera_rotates_the_picture(suite, limit):
    with sac.make_env(settings(), suite) as env:
        turns = env.unwrapped.turns
        assert np.allclose(turns, [[0, 0, limit * (i / 50 - 1)] for i in range(100)])
        env.unwrapped.turns[:] = [0, 0, -90]
        frames = [env.reset(seed=0)[0], env.step(np.zeros(6))[0]]
    with sac.make_env(settings(), "clean") as env:
        clean = [env.reset(seed=0)[0], env.step(np.zeros(6))[0]]
    assert np.abs(np.rot90(clean, 1, (2, 3)).astype(int) - frames).mean() < 2


@pytest.mark.parametrize("suite, scale", [("shift_easy", 1.5), ("shift_hard", 1)])
def test_shifts_lie_on_the_benchmarks_rectangle(suite, scale):
    with sac.make_env(settings(env_id="finger-spin"), suite) as env:
        x, y, z = scale * env.unwrapped.turns.T
        assert np.allclose([x[::25], y[::25]], [[-6, -6, 12, 12], [-6, 6, 6, -6]]) and not z.any()
        assert (np.isclose(abs(y), 6) | np.isclose(abs(x - 3), 9)).all() and len({*zip(x, y, strict=True)}) == 100
        env.unwrapped.turns[:] = [12, 6, 0]
        env.reset(seed=0)
        a, b = np.radians([12, 6])
        assert np.allclose(env.unwrapped.turn[:, 2], [np.cos(a) * np.sin(b), -np.sin(a), np.cos(a) * np.cos(b)])
    with pytest.raises(sac.RunError, match="not for reacher"):
        sac.make_env(settings(env_id="reacher-easy"), suite)


def test_a_test_meets_each_pose_once_and_a_roll_follows_the_shift():
    with sac.make_env(settings(env_id="finger-spin"), "rotate_shift_hard") as env:
        game, poses = env.unwrapped, set()
        for episode in range(100):
            sac.begin_episode(env, 7, episode)
            poses.add(game.turn.tobytes())
        assert len(poses) == 100
        game.turns[:] = [12, 6, 90]
        env.reset(seed=0)
        a, b = np.radians([12, 6])  # the roll leaves the line of sight where the shift has put it
        assert np.allclose(game.turn[:, 2], [np.cos(a) * np.sin(b), -np.sin(a), np.cos(a) * np.cos(b)])


def write_colors(folder):
    """Entry i has a body of brightness i / 100."""
    (folder / "colors").mkdir(parents=True)
    entries = np.tile([0.1, 0.1, 0.1, 0.2, 0.2, 0.2, 0, 0, 0, 0, 0, 1], (100, 1))
    entries[:, 6:9] = np.arange(100)[:, None] / 100
    np.savetxt(folder / "colors/color_hard.csv", entries, delimiter=",")


def test_the_benchmarks_colours_are_used_when_they_are_there(tmp_path):
    write_colors(tmp_path)
    with sac_dmc_ear.make_env(settings(sac_dmc_ear, data_dir=str(tmp_path)), "color_hard") as env:
        for seed in range(3):
            frame, body = env.reset(seed=seed)[0], env.unwrapped.physics.named.model.mat_rgba["self", :3]
            assert np.ptp(body) == 0 and np.isclose(100 * body[0], round(100 * body[0]), atol=1e-4)
            assert frame[2, 0, 0] > 5 * frame[0, 0, 0]  # a blue sky
        assert "of the benchmark's color_hard" in sac.describe(env)["definition"]
    with pytest.raises(sac.RunError, match="color_easy.csv must hold 100 rows"):
        sac.make_env(settings(data_dir=str(tmp_path)), "color_easy")


@pytest.mark.parametrize("task", ["walker-walk", "finger-spin"])
def test_a_colour_video_plays_on_a_screen_behind_the_body(task, tmp_path):
    write_colors(tmp_path)
    write_frames(tmp_path / "video_hard/clip", [RED, (0, 255, 0)])
    first, second = play("color_video_hard", steps=1, env_id=task, data_dir=str(tmp_path))[0]
    red, green = first[..., 0] > 2 * first[..., 1] + 20, second[..., 1] > 2 * second[..., 0] + 20
    assert 0.2 < red.mean() < 0.99 and (red & green).sum() > 0.8 * red.sum()


def test_min_reward_ends_an_episode_at_the_first_control_step_below_it():
    with sac.make_env(settings(env_id="cartpole-balance", action_repeat=1), "clean") as env:
        env.reset(seed=0)
        steps = [env.step(np.full(1, 0.2))[1:3] for _ in range(100)]
    rewards, ended = np.transpose(steps)
    last = np.argmax(rewards < 0.6)
    assert last > 8 and not ended.any()
    with sac.make_env(settings(env_id="cartpole-balance", min_reward=0.6), "clean") as env:
        env.reset(seed=0)
        rewards_cut, ended = np.transpose([env.step(np.full(1, 0.2))[1:3] for _ in range(last // 8 + 1)])
    assert ended.tolist() == [0] * (last // 8) + [1] and np.isclose(rewards_cut.sum(), rewards[: last + 1].sum())


def test_colours_follow_the_benchmarks_distribution():
    with sac.make_env(settings(), "color_easy") as env:
        game, drawn = env.unwrapped, []
        game.np_random, game.paint = np.random.default_rng(0), lambda name, **colors: drawn.extend(colors.values())
        for _ in range(2000):
            game.restyle()
            drawn.append(game.physics.named.model.mat_rgba["self", :3].copy())
    floor, second, sky, body = np.reshape(drawn, (2000, 4, 3)).transpose(1, 0, 2)
    assert np.allclose(np.median([floor, body, sky], 1), [[0.1, 0.2, 0.3], [0.7, 0.5, 0.3], [0.4, 0.6, 0.8]], atol=0.01)
    assert np.allclose(body.std(0), 0.1, atol=0.01) and np.allclose(second, floor + 0.1) and floor.min() == 0


def test_painting_the_stock_colours_changes_nothing():
    with sac.Painted(settings()) as env:
        before = env.reset(seed=0)[0]
        env.paint("grid", rgb1=(0.1, 0.2, 0.3))
        env.paint("skybox", rgb1=(0.4, 0.6, 0.8))
        assert np.array_equal(env.frame(), before)


@pytest.mark.parametrize(
    "suite, task, floor",
    [
        ("video_easy", "walker-walk", "kept"),
        ("video_hard", "walker-walk", "gone"),
        ("background:0.1", "walker-walk", "kept"),
        ("background:0.1", "cartpole-balance", "faint"),
        ("background:0.1", "reacher-easy", "gone"),
    ],
)
def test_the_video_appears_and_the_floor_is_as_defined(suite, task, floor, tmp_path):
    for name in "DAVIS", "video_easy", "video_hard":
        write_frames(tmp_path / name / "clip", [RED])
    frame = play(suite, steps=0, env_id=task, data_dir=str(tmp_path))[0][0]
    assert share(frame[2:6], RED) > 0.7
    red = np.median(frame[-5:-2, :, 0])
    assert {"kept": red < 90, "faint": 120 < red < 220, "gone": red > 240}[floor]


def test_green_screen_videos_rotate_by_episode_and_loop_in_natural_order(tmp_path):
    write_frames(tmp_path / "video_easy/clip2", [(20 * i, 0, 0) for i in range(11)], "frame{}.png")
    write_frames(tmp_path / "video_easy/clip1", [BLUE])
    (tmp_path / "video_easy/clip1/._0.png").write_text("a resource fork")
    frames = play("video_easy", [0, None], 12, data_dir=str(tmp_path))[0][:, 0, 0]
    assert frames[:13, 0].tolist() == [*range(0, 220, 20), 0, 20] and (frames[13:] == BLUE).all()


@pytest.mark.parametrize(
    "suite, pace", [("distracting:0.001", 2), ("dmcgb_distracting:0.001", 1), ("distracting_static:0.001", 0)]
)
def test_the_sky_plays_back_and_forth_at_its_pace(suite, pace, tmp_path):
    write_frames(tmp_path / "DAVIS/clip", [(25 * i, 0, 0) for i in range(8)])
    shown = np.round(play(suite, steps=9, action_repeat=2, data_dir=str(tmp_path))[0][:, 0, 0, 0] / 25)
    there_and_back = [*range(8), *range(7, -1, -1)]
    assert any(shown.tolist() == [there_and_back[(s + pace * t) % 16] for t in range(10)] for s in range(16))


def test_davis_as_it_unpacks_gives_its_first_training_videos(tmp_path):
    with sac.contextlib.redirect_stderr(None):
        from distracting_control.background import DAVIS17_TRAINING_VIDEOS as names
    for name in [*names, "bike-packing"]:
        write_frames(tmp_path / "DAVIS/JPEGImages/480p" / name, [RED], "{:05}.jpg")
    write_frames(tmp_path / "DAVIS/Annotations/480p/bear", [BLUE])
    for suite, videos in {"distracting:0.1": 4, "distracting:.2": 8, "hard": 60, "dmcgb_distracting:0.15": 6}.items():
        with sac.make_env(settings(data_dir=str(tmp_path)), suite) as env:
            assert [clip[0].parent.name for clip in env.unwrapped.videos.clips] == names[:videos]
            assert sac.describe(env)["stand_in"] is False


def test_a_users_video_file_plays(tmp_path):
    (folder := tmp_path / "my é data/video_hard").mkdir(parents=True)
    sac.write_video(folder / "Holiday 1.MP4", [np.full((32, 32, 3), color, np.uint8) for color in (RED, BLUE)])
    frames = play("video_hard", steps=1, data_dir=str(folder.parent))[0]
    assert share(frames[0], RED) > 0.8 and share(frames[1], BLUE) > 0.8


@pytest.mark.parametrize(
    "files, message",
    [
        ([], "must be a folder that holds"),
        (["video_easy/notes.txt"], "empty or unreadable"),
        (["video_easy/a.mp4"], "cannot decode .*a.mp4"),
        (["video_easy/good/9.png"], "cannot decode .*9.png"),
    ],
)
def test_bad_data_is_refused(files, message, tmp_path):
    for name in files:
        write_frames((tmp_path / name).parent, [RED] * ("good" in name))
        (tmp_path / name).write_text("not a picture")
    with pytest.raises(sac.RunError, match=message):
        sac.make_env(settings(data_dir=str(tmp_path)), "video_easy")


def write_clip(path, count=50):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream({".webm": "vp9", ".avi": "mpeg4"}.get(path.suffix, "libx264"), 20, width=32, height=32)
        for frame in [*map(av.VideoFrame.from_ndarray, noise), None]:
            file.mux(stream.encode(frame))


@pytest.mark.parametrize("name", ["clip/3.png", "clip/3.jpg", "a.mp4", "a.mov", "a.mkv", "a.webm", "a.avi"])
def test_a_file_that_is_cut_off_is_refused_at_the_start(name, tmp_path):
    path = tmp_path / "video_easy" / name
    if "clip" in name:
        write_frames(path.parent, [RED] * 6, "{}" + path.suffix)
        sac.iio.imwrite(path, sac.stand_in_video(0, 64)[0])
    else:
        write_clip(path)
    assert len(sac.Videos(str(tmp_path), "video_easy", 10).load(0, 8)) == (6 if "clip" in name else 50)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(sac.RunError, match=f"cannot decode .*{name}"):
        sac.Videos(str(tmp_path), "video_easy", 10)


@pytest.mark.parametrize("folder", ["video_easy", "video-easy", "Video Easy"])
@pytest.mark.parametrize("kind", [".mp4", ""], ids=["files", "folders of frames"])
def test_thumbnails_and_links_are_no_videos(folder, kind, tmp_path):
    root = tmp_path / folder
    for name in "abc":
        write_clip(root / f"{name}.mp4", 2) if kind else write_frames(root / name, [RED])
    write_frames(root / "thumbnails", [BLUE] * 3)
    write_frames(tmp_path / "places", [BLUE])
    for name in "a.jpg", "b.jpg", "c-poster.jpg", "cover.png":
        sac.iio.imwrite(root / name, np.zeros((8, 8, 3), np.uint8))
    for name, target in {"loop": root, "again": ".", "up": ".."}.items():
        (root / name).symlink_to(target)
    clips = sac.Videos(str(tmp_path), "video_easy", 10).clips
    assert [clip[0].relative_to(root).parts[0] for clip in clips] == [name + kind for name in "abc"]


def test_a_near_miss_of_a_folders_name_is_named(tmp_path, capsys):
    for name in "places", "videos_easy", "notes":
        (tmp_path / name).mkdir()
    assert sac.data_folder(str(tmp_path), "DAVIS") is None and not capsys.readouterr().out
    assert sac.data_folder(str(tmp_path), "video_easy") is None and "videos_easy" in capsys.readouterr().out
    (tmp_path / "video-hard").mkdir()
    (tmp_path / "video hard").mkdir()
    with pytest.raises(sac.RunError, match="Rename one"):
        sac.data_folder(str(tmp_path), "video_hard")


@pytest.mark.parametrize("suite", ["color_hard", "video_hard", "camera:0.3"])
def test_a_batch_of_test_episodes_is_those_episodes_one_by_one(suite):
    torch.manual_seed(0)
    args = settings(env_id="cartpole-balance", episode_length=24, hidden_dim=32)
    agent, returns = sac.Agent(args, (9, 32, 32), 1), []
    for args.eval_envs in 1, 2:
        returns.append(sac.evaluate(agent, args, suite, 3, seed=5)["returns"])
    assert returns[1] == pytest.approx(returns[0], abs=1e-4) and len(set(np.round(returns[0], 3))) == 3


@pytest.mark.filterwarnings("ignore:.*(Box|unwrapped|render)")
@pytest.mark.parametrize("suite", ["color_hard", "video_easy", "camera:0.3"])
def test_a_suite_is_a_plain_gymnasium_environment(suite, tmp_path):
    sizes = {"image_size": 32, "episode_length": 12, "fast_render": True}
    env = gym.make("sac_dmc_baselines:DMC-v0", task="walker-walk", suite=suite, render_mode="rgb_array", **sizes)
    check_env(env.unwrapped)
    with gym.wrappers.RecordVideo(env, str(tmp_path / "videos")) as recorded:
        frames = [recorded.reset(seed=0)[0], *(recorded.step(np.zeros(6))[0] for _ in range(3))]
        assert np.array_equal(recorded.render(), frames[-1]) and np.array_equal(frames[0], play(suite, steps=0)[0][0])
    assert len(sac.iio.imread(next(tmp_path.glob("videos/*.mp4")), plugin="pyav")) >= 3


@pytest.mark.parametrize(
    "given, fits",
    [({}, True), ({"action_repeat": 2}, True), ({"action_repeat": 3}, False), ({"task": "walker-run"}, False)],
)
def test_a_wrapped_suite_takes_the_runs_action_repeat_once(given, fits, monkeypatch):
    def wrapped():
        return gym.Wrapper(gym.make("sac_dmc_baselines:DMC-v0", image_size=32, fast_render=True, **given))

    monkeypatch.setitem(gym.registry, "Wrapped-v0", gym.envs.registration.EnvSpec("Wrapped-v0", wrapped))
    if not fits:
        with pytest.raises(sac.RunError, match="but the run has walker-walk at 4"):
            play("Wrapped-v0")
        return
    (frames, physics), (clean, expected) = play("Wrapped-v0"), play("clean")
    assert np.array_equal(frames, clean) and np.allclose(physics, expected)
    with sac.make_env(settings(episode_length=8), "Wrapped-v0") as env:
        env.reset(seed=0)
        assert [env.step(np.zeros(6))[3] for _ in range(2)] == [False, True]


def test_the_clean_task_is_dm_controls_own_and_its_time_limit_is_no_end():
    reference = sac.control_suite().load("cartpole", "swingup", task_kwargs={"random": 5})
    reference.reset()
    with sac.make_env(settings(env_id="cartpole-swingup", image_size=84, fast_render=False), "clean") as env:
        assert np.array_equal(env.reset(seed=5)[0][-3:].transpose(1, 2, 0), reference.physics.render(84, 84, 0))
        env.unwrapped.frame = lambda: np.zeros((84, 84, 3), np.uint8)
        for t in range(1, 126):
            steps = [reference.step([0.5]) for _ in range(8)]
            expected = pytest.approx(sum(step.reward for step in steps)), False, steps[-1].last()
            assert env.step(np.array([0.5]))[1:4] == expected and steps[-1].last() == (t == 125)
    reference.physics.free()


def test_a_task_beyond_the_papers_plays_under_a_distraction():
    frames, _ = play("hard", env_id="quadruped-walk")
    assert frames.std() > 20 and not np.array_equal(frames[0], frames[-1])


@pytest.mark.parametrize("backend", ["off"])
def test_missing_opengl_is_explained(backend, tmp_path):
    process = start(sac.__file__, TINY_CONTROL, tmp_path / "run", MUJOCO_GL=backend)
    output = process.communicate()[0]
    assert process.returncode == 1 and "cannot render with OpenGL" in output and "Traceback" not in output
    assert not (tmp_path / "run").exists()
