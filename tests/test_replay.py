import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sac_dmc_sar as sac


def make(folder, stack=3, capacity=10, side=2):
    args = sac.Args(frame_stack=stack, buffer_size=capacity, run_dir=str(folder))
    return sac.Replay(args, ((stack, side, side), 1), torch.device("cpu"))


def play(replay, lengths, naive, stack=3):
    """Adds episodes of numbered frames, and keeps whole stacks in `naive`, by the number of the last frame."""
    for length in lengths:
        obs = np.full((stack, 2, 2), replay.count % 256, np.uint8)
        start = replay.count
        for t in range(length):
            number, ended = start + t + 1, t == length - 1 and length % 2
            next_obs = np.concatenate([obs[1:], np.full((1, 2, 2), number % 256, np.uint8)])
            replay.add(obs, np.array([-number]), number, next_obs, ended, first=t == 0)
            naive[number], obs = (max(start, number - stack), obs, next_obs, ended), next_obs


def check(replay, naive, oldest):
    batch = replay.sample(1500)
    assert set(batch.reward.tolist()) == {number for number, (needs, *_) in naive.items() if needs >= oldest}
    _, obs, next_obs, ended = (np.array(column) for column in zip(*map(naive.get, batch.reward.tolist()), strict=True))
    assert np.array_equal(batch.obs, obs) and np.array_equal(batch.next_obs, next_obs)
    assert np.array_equal(batch.terminated, ended) and torch.equal(batch.action[:, 0], -batch.reward)


episodes = st.lists(st.integers(1, 9), min_size=1, max_size=6)


@settings(deadline=None, max_examples=50, database=None)
@given(stack=st.integers(1, 4), spare=st.integers(1, 30), saved=episodes, lost=episodes, later=episodes)
def test_it_equals_a_naive_buffer_across_ends_wrap_around_and_a_crash(stack, spare, saved, lost, later):
    with tempfile.TemporaryDirectory() as folder:
        replay, naive, capacity = make(folder, stack, stack + spare), {}, stack + spare
        play(replay, saved, naive, stack)
        check(replay, naive, replay.count - capacity)
        checkpoint = replay.state_dict()
        play(replay, lost, {}, stack)
        replay.state_dict()  # a checkpoint that never reached the disk

        replay = make(folder, stack, capacity)
        replay.load_state_dict(checkpoint)
        check(replay, naive, replay.count - capacity)
        play(replay, later, naive, stack)
        check(replay, naive, replay.count - capacity)


def test_100k_frames_take_under_2_3_gb():
    replay = sac.Replay(sac.Args(), ((9, 84, 84), 6), torch.device("cpu"))
    assert replay.capacity == 100_000 and replay.frames.nbytes + replay.steps.nbytes + replay.ages.nbytes < 2.3e9


def test_a_checkpoint_writes_one_segment_and_the_folder_stays_bounded(tmp_path, monkeypatch):
    replay = make(tmp_path, capacity=3000)
    for _ in range(8):
        play(replay, [1100], {})
        replay.state_dict()
    assert len(list(replay.folder.iterdir())) <= 6
    written = []
    monkeypatch.setattr(sac, "save_tensors", lambda path, content: written.append(len(content[0])))
    replay.state_dict()
    assert written == [8 * 1101 % 1000]


@pytest.mark.parametrize("harm, message", [(Path.unlink, "missing"), (lambda path: path.write_text("x"), "damaged")])
def test_a_bad_segment_is_named(tmp_path, harm, message):
    play(replay := make(tmp_path), [5], {})
    state = replay.state_dict()
    harm(replay.folder / "0.pt")
    with pytest.raises(sac.RunError, match=f"0.pt is {message}"):
        make(tmp_path).load_state_dict(state)
