"""A seed fixes an environment of one's own, and its frames are read as they were meant."""

import numpy as np
import pytest
from helpers import SCRIPTS, TINY_PPO, same, train, weights

PPO, SAC = SCRIPTS[0], SCRIPTS[3]


def first_frame(name, **settings):
    PPO.say_once.cache_clear()
    return PPO.make_envs(PPO.make_args(env_id=f"toys:{name}-v0", **settings), f"toys:{name}-v0", 1, 0).reset().obs[0]


def test_an_environment_that_draws_from_numpy_is_seeded_and_tests_leave_its_stream_alone(tmp_path, capsys):
    flags = TINY_PPO + "--env-id toys:Global-v0 --total-timesteps 96 --eval-every "
    for every in 0, 32:
        np.random.seed(every)
        train(PPO, flags + str(every), tmp_path / str(every))
    assert same(weights(PPO, tmp_path / "0"), weights(PPO, tmp_path / "32"))
    assert "ignores the seed" not in capsys.readouterr().out


def test_an_environment_that_ignores_its_seed_gets_a_warning(capsys):
    PPO.check_suites(PPO.make_args(env_id="toys:Unseeded-v0"))
    assert "toys:Unseeded-v0 ignores the seed of its reset" in capsys.readouterr().out


def test_every_copy_of_a_rendered_environment_aims_its_camera_alike():
    args, frames = SAC.make_args(env_id="Reacher-v5", from_pixels=True, env_kwargs='{"width": 48, "height": 48}'), []
    for _ in range(3):
        with SAC.make_env(args, "Reacher-v5") as env:
            frames.append(env.reset(seed=5)[0])
    assert frames[0].std() > 1 and all(np.array_equal(frames[0], frame) for frame in frames)


def test_each_channel_keeps_its_own_range(capsys):
    assert first_frame("Depth")[0, 0].tolist() == [51, 102, 255, 64] and "warning" not in capsys.readouterr().out
    assert first_frame("Depth", image_layout="legacy")[0, 0].tolist() == [0, 0, 0, 64]
    first_frame("LooseDepth")
    assert "Declare bounds for each channel" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name, layout, shape, warns",
    [
        ("Deep", "auto", (7, 7, 20), False),
        ("Deep", "legacy", (7, 20, 7), False),
        ("Odd", "auto", (9, 20, 7), True),
        ("Odd", "channels_last", (7, 9, 20), False),
    ],
)
def test_channels_are_found_or_asked_about(name, layout, shape, warns, capsys):
    assert first_frame(name, image_layout=layout).shape == shape
    assert ("--image-layout" in capsys.readouterr().out) == warns


def test_a_run_stored_before_the_layout_flag_reads_frames_as_it_did(tmp_path):
    train(PPO, TINY_PPO + "--env-id toys:Deep-v0 --image-layout legacy --total-timesteps 32", tmp_path)
    checkpoint = PPO.load_tensors(tmp_path / "checkpoint.pt")
    del checkpoint["args"]["image_layout"]
    PPO.save_tensors(tmp_path / "checkpoint.pt", checkpoint)
    assert train(PPO, "--resume --total-timesteps 64", tmp_path)["global_step"] == 64
    assert PPO.read_checkpoint(tmp_path)["spaces"][0] == (7, 20, 7)


def test_a_script_renders_on_the_gpu_that_it_trains_on(monkeypatch):
    environment = {}
    monkeypatch.setattr(SAC.os, "environ", environment)
    monkeypatch.setattr(SAC.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(SAC, "egl_devices", lambda: {0: 3})
    SAC.needs_opengl()
    assert environment == {"MUJOCO_EGL_DEVICE_ID": "3"}
    environment["MUJOCO_EGL_DEVICE_ID"] = "1"
    SAC.needs_opengl()
    assert environment == {"MUJOCO_EGL_DEVICE_ID": "1"}
