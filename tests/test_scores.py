"""No command drops a score of the stored weights, or keeps one of other weights."""

import json

import pytest
from helpers import SCRIPTS, TINY_CONTROL, each_family, every_script, is_ppo, toy_flags, toy_id, train

from benchmark import evaluate

PPO, SAC = SCRIPTS[0], SCRIPTS[3]


def add_scores(folder, *flags):
    evaluate.main(["--run-dir", str(folder), "--no-cuda", "--episodes", "3", "--suites", *flags])
    return json.loads((folder / "results.json").read_text())


def logged(folder):
    return [(record["step"], record["suite"]) for record in map(json.loads, (folder / "evaluations.jsonl").open())]


def stop_inside_an_update(flags, folder):
    """PPO keeps the optimiser steps of an update that was stopped, but its step does not advance."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        descend = PPO.Learner.descend
        patch.setattr(PPO.Learner, "descend", lambda *args: (descend(*args), PPO.STOP_SIGNALS.append(15)))
        train(PPO, flags, folder)


@every_script
def test_resuming_a_finished_run_keeps_its_scores_and_extending_it_keeps_only_the_floor(script, tmp_path):
    own, other, third = (toy_id(script, name) for name in ("Side", "Limited", "Ending"))
    train(script, toy_flags(script) + "--total-timesteps 32", tmp_path)
    before = add_scores(tmp_path, own, other, "--random", "--cost")
    after = train(script, "--resume", tmp_path)
    assert all(after[key] == before[key] for key in ("eval", "successes", "data", "random", "cost"))
    after = train(script, f"--resume --capture-video --eval-suites {third}", tmp_path)
    assert after["eval"] == before["eval"] | {third: [3]} and after["cost"] == before["cost"]
    later = train(script, "--resume --total-timesteps 40", tmp_path)
    assert (list(later["eval"]), later["random"], "cost" in later) == ([third], before["random"], False)


def test_scores_added_before_the_final_test_reach_the_results(tmp_path):
    train(PPO, toy_flags(PPO) + "--total-timesteps 32", tmp_path)
    (tmp_path / "results.json").unlink()
    evaluate.main(["--run-dir", str(tmp_path), "--episodes", "2", "--suites", "toys:Ending-v0"])
    assert train(PPO, "--resume", tmp_path)["eval"]["toys:Ending-v0"] == [3, 3]


def test_a_stand_in_never_replaces_a_score_on_real_data(tmp_path):
    (clip := tmp_path / "data/video_easy/clip").mkdir(parents=True)
    SAC.iio.imwrite(clip / "0.png", SAC.np.zeros((8, 8, 3), "uint8"))
    train(SAC, TINY_CONTROL + "--total-timesteps 8", run := tmp_path / "run")
    real = add_scores(run, "video_easy", "--data-dir", str(tmp_path / "data"))["eval"]["video_easy"]
    assert add_scores(run, "video_easy", "--force", "--episodes", "4")["eval"]["video_easy"] == real
    assert train(SAC, "--resume --eval-suites video_easy --eval-episodes 4", run)["eval"]["video_easy"] == real


def test_cut_episodes_never_replace_whole_ones(tmp_path):
    whole = train(PPO, toy_flags(PPO, "Ending") + "--total-timesteps 32", tmp_path)["eval"]
    assert train(PPO, "--resume --eval-max-steps 2 --eval-episodes 2", tmp_path)["eval"] == whole


def test_weights_that_moved_within_one_step_lose_their_scores(tmp_path):
    train(PPO, toy_flags(PPO) + "--total-timesteps 32", tmp_path)
    add_scores(tmp_path, "toys:Ending-v0")
    stop_inside_an_update("--resume --total-timesteps 64", tmp_path)
    assert "toys:Limited-v0" not in add_scores(tmp_path, "toys:Limited-v0")["eval"]
    assert set(train(PPO, "--resume --total-timesteps 32", tmp_path)["eval"]) == {"toys:Side-v0", "toys:Limited-v0"}


def test_the_weights_kept_for_a_test_outlast_a_stop_in_the_next_update(tmp_path):
    tested = train(PPO, toy_flags(PPO) + "--total-timesteps 32 --eval-every 32 --keep-weights", tmp_path)["weights"]
    stop_inside_an_update("--resume --total-timesteps 64", tmp_path)
    stopped = PPO.read_checkpoint(tmp_path)
    assert stopped["global_step"] == 32 and stopped["weights"] != tested
    train(PPO, "--resume", tmp_path)
    assert PPO.checksum_of(PPO.load_agent(tmp_path / "weights/32")) == tested


@each_family
def test_a_stop_in_a_periodic_test_only_puts_its_other_suites_off(script, tmp_path, monkeypatch):
    first, second = toy_id(script, "Side"), toy_id(script, "Limited")
    flags = toy_flags(script) + f"--total-timesteps {64 if is_ppo(script) else 36} --eval-every 32"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        log_record = script.log_record
        patch.setattr(script, "log_record", lambda *args: (log_record(*args), script.STOP_SIGNALS.append(15)))
        train(script, f"{flags} --eval-suites {first} {second}", tmp_path)
    assert logged(tmp_path) == [(32, first)]
    end = train(script, "--resume", tmp_path)["global_step"]
    assert logged(tmp_path) == [(32, first), (32, second), (end, first), (end, second)]


@each_family
def test_a_crash_leaves_no_score_beyond_the_checkpoint(script, tmp_path, monkeypatch):
    log_record = script.log_record
    monkeypatch.setattr(script, "log_record", lambda *args: (log_record(*args), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        train(script, toy_flags(script) + "--eval-every 32", tmp_path)
    assert evaluate.describes(
        json.loads((tmp_path / "evaluations.jsonl").read_text()), script.read_checkpoint(tmp_path)
    )
