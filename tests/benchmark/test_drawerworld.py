"""DrawerWorld on the real simulator and renderer."""

import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

ROOT = Path(__file__).parents[2]
TEXTURES = ["Grid", "Black", "Blanket", "Fabric", "Metal", "Marble", "Wood"]
IDLE = np.zeros(4, np.float32)


@pytest.fixture(autouse=True)
def checkout_without_textures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.delenv("DRAWERWORLD_TEXTURES", raising=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's texture folder, named as people name them."""
    path = tmp_path / "my 'tëxtures' & \"more\""
    path.mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DRAWERWORLD_TEXTURES", f"~/{path.name}")
    return path


def make(task="Open", texture="Grid", **kwargs):
    return gym.make(f"benchmark.drawerworld:Drawer{task}-{texture}-v0", **kwargs)


def fingers_and_handle(data):
    fingers = (data.site("leftEndEffector").xpos + data.site("rightEndEffector").xpos) / 2
    return fingers, data.body("drawer_link").xpos - (0, 0.16, 0)


def scripted(task, data, step):
    """Hover over the handle, lower the fingers behind it (to pull) or before it (to push), then move along y."""
    fingers, handle = fingers_and_handle(data)
    beside, along = (0.01, -0.04) if task == "Open" else (-0.025, 0.04)
    offset = (0, beside, 0.08) if step < 16 else (0, beside, -0.03) if step < 28 else (0, along, -0.03)
    return np.append(np.clip(15 * (handle + offset - fingers), -1, 1), -1).astype(np.float32)


def stock_sawyer(task, drawer):
    """Meta-World's own environment, with its drawer at the given position."""
    from metaworld import envs, types

    sawyer = getattr(envs, f"SawyerDrawer{task}EnvV3")()
    settings = {"env_cls": type(sawyer), "rand_vec": drawer.copy(), "partially_observable": True}
    sawyer.set_task(types.Task(task, pickle.dumps(settings)))
    sawyer.reset()
    return sawyer


@pytest.mark.parametrize(("task", "goal", "tolerance"), [("Open", 0.58, 0.08), ("Close", 0.73, 0.06)])
def test_a_scripted_policy_succeeds_with_meta_worlds_physics_and_vais_reward(task, goal, tolerance):
    with make(task) as env:
        env.reset(seed=3)
        ours = env.unwrapped.sawyer
        stock = stock_sawyer(task, ours.model.body("drawer").pos)
        if task == "Close":
            stock.data.joint("goal_slidey").qpos = -0.16
        rewards, successes = [], []
        for step in range(60):
            action = scripted(task, ours.data, step)
            _, reward, terminated, _, info = env.step(action)
            expected = 0
            for _ in range(2):
                stock.step(action)
                fingers, handle = fingers_and_handle(stock.data)
                r, d = math.dist(fingers, handle), abs(handle[1] - goal)
                expected -= r
                if r < 0.05:
                    expected += max(0, 1000 * (0.2 - d) + 1000 * (math.exp(-d * d / 0.01) + math.exp(-d * d / 0.001)))
            np.testing.assert_allclose(ours.data.qpos, stock.data.qpos, atol=1e-6)
            assert reward == pytest.approx(expected, rel=1e-4)
            assert info["success"] == (d <= tolerance)
            assert not terminated
            rewards.append(reward)
            successes.append(info["success"])
    assert successes[-1] and not successes[0]
    assert min(rewards) < 0 and max(rewards) > 3000


@pytest.mark.parametrize("task", ["Open", "Close"])
def test_an_idle_policy_fails_and_is_truncated_after_100_steps(task):
    with make(task) as env:
        env.reset(seed=0)
        ends = [env.step(IDLE)[2:] for _ in range(100)]
    assert ends == [(False, step == 99, {"success": False}) for step in range(100)]


def test_gymnasium_accepts_it():
    with make("Close", render_mode="rgb_array") as env:
        assert env.observation_space == gym.spaces.Box(0, 255, (100, 100, 3), np.uint8)
        assert env.action_space == gym.spaces.Box(-1, 1, (4,), np.float32)
        check_env(env.unwrapped)


def play(env, seed):
    """The frames, rewards and final joint positions of a few fixed actions."""
    actions = np.random.default_rng(0).uniform(-1, 1, (4, 4)).astype(np.float32)
    first, _ = env.reset(seed=seed)
    frames, rewards, *_ = zip(*map(env.step, actions), strict=True)
    return np.stack([first, *frames]), rewards, env.unwrapped.sawyer.data.qpos.copy()


def test_the_seed_alone_fixes_the_episode():
    with make() as env:
        first, other, again = play(env, 1), play(env, 2), play(env, 1)
    np.testing.assert_equal(again, first)
    assert (first[0][0] != other[0][0]).any()
    assert (first[0][0] != first[0][-1]).any()


def test_a_texture_changes_the_table_and_nothing_else():
    tables, episodes = set(), []
    for texture in TEXTURES:
        with make("Close", texture) as env:
            episodes.append(play(env, 0))
            suite = env.metadata["suite"]
            if texture == "Grid":
                model = env.unwrapped.sawyer.model
                geoms = env.unwrapped.camera.render(segmentation=True)[::-1, :, 0]
                table = model.geom_matid[geoms] == model.material("top").id
        assert suite.keys() == {"definition", "data", "stand_in"} and texture in suite["definition"]
        assert suite["stand_in"] == (texture not in ("Grid", "Black"))
        assert suite["data"].startswith("Meta-World's ") if suite["stand_in"] else suite["data"] is None
    outline = np.lib.stride_tricks.sliding_window_view(np.pad(table, 1, "edge"), (3, 3))
    objects = ~outline.any((2, 3))  # smoothed edges blend with the table
    assert table.mean() > 0.6 and objects.mean() > 0.1
    grid = episodes[0][0][-1]
    for frames, *physics in episodes[1:]:
        np.testing.assert_equal(physics, episodes[0][1:])
        changed = (frames[-1] != grid).any(-1)
        assert changed[table].mean() > 0.99 and changed[objects].mean() < 0.02
        tables.add(frames[-1].tobytes())
    assert len(tables) == len(TEXTURES) - 1


def test_frames_stay_right_while_other_environments_come_and_go():
    with make() as train:
        from dm_control import suite

        cartpole = suite.load("cartpole", "swingup").physics
        drawer_frame, _ = train.reset(seed=0)
        cartpole_frame = cartpole.render(64, 64, camera_id=0)
        assert drawer_frame.std() > 10 and cartpole_frame.std() > 10

        def check():
            np.testing.assert_array_equal(cartpole.render(64, 64, camera_id=0), cartpole_frame)
            np.testing.assert_array_equal(train.unwrapped.render(), drawer_frame)

        wood_frames = []
        for _ in range(2):
            with make("Close", "Wood") as test:
                check()
                wood_frames.append(test.reset(seed=0)[0])
                check()
            check()
        np.testing.assert_array_equal(*wood_frames)
        cartpole.free()
        np.testing.assert_array_equal(train.unwrapped.render(), drawer_frame)


@pytest.mark.parametrize(
    ("name", "mode", "size", "colour", "lit"),
    [
        ("fabric.png", "RGBA", (7, 3), (200, 0, 0, 128), [True, False, False]),
        ("Fabric.JPG", "CMYK", (3001, 33), (255, 255, 0, 0), [False, False, True]),
        ("FABRIC.png", "I;16", (1, 1), 30000, [True, True, True]),
    ],
)
def test_the_users_file_covers_the_table(folder, name, mode, size, colour, lit):
    Image.new(mode, size, colour).save(folder / name)
    with make(texture="Fabric") as env:
        frame, _ = env.reset(seed=0)
        assert env.metadata["suite"]["data"] == str(folder / name)
        assert env.metadata["suite"]["stand_in"] is False
    assert list(frame[-10:].mean((0, 1)) > 60) == lit


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metal.png": b""}, "wood.png.*holds none"),
        ({"wood.png": b"", "Wood.jpg": b""}, "holds Wood.jpg, wood.png"),
        ({"wood.png": b""}, "wood.png is not a readable image"),
        ({"wood.png": b"\x89PNG\r\n\x1a\n cut short"}, "wood.png is not a readable image"),
    ],
)
def test_a_bad_texture_file_is_named(folder, files, message):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        make(texture="Wood")


def test_a_missing_folder_stops_only_the_textures_that_need_it(folder):
    folder.rmdir()
    with pytest.raises(ValueError, match=r"DRAWERWORLD_TEXTURES: cannot read .*tëxtures"):
        make(texture="Wood")
    with make(texture="Black") as env:
        assert env.reset(seed=0)[0][-10:].max() == 0


def test_it_renders_headless_with_no_setting():
    code = "import gymnasium as gym; print(gym.make('benchmark.drawerworld:DrawerOpen-Grid-v0').reset()[0].std())"
    bare = {
        name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY")
    }
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=bare, capture_output=True, text=True, check=True
    )
    assert float(result.stdout) > 10
    assert "Traceback" not in result.stderr
