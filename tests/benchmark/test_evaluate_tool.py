import fcntl
import json
import shutil

import imageio.v3 as iio
import numpy as np
import pytest
from helpers import small

import ppo_procgen_baselines
import sac_dmc_baselines
import sac_dmc_sar
from benchmark import evaluate

CONTROL = (
    "--env-id cartpole-balance --image-size 24 --num-convs 2 --hidden-dim 32 --batch-size 4 --learning-starts 6"
    " --episode-length 24 --fast-render --total-timesteps 8 --eval-episodes 2 --eval-suites clean"
    " --no-cuda --no-compile"
)
PROCGEN = (
    "--algo darl --num-envs 2 --num-steps 8 --num-minibatches 1 --update-epochs 1 --total-timesteps 48"
    " --eval-episodes 1 --eval-suites test --no-cuda --no-compile"
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("evaluate") / "run"
    sac_dmc_sar.main([*CONTROL.split(), "--run-dir", str(run_dir)])
    return run_dir


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "a run é")


def play(run_dir, *flags):
    evaluate.main(["--run-dir", f"{run_dir}/", "--episodes", "2", "--no-cuda", "--suites", *flags])
    return [json.loads(line) for line in (run_dir / "evaluations.jsonl").read_text().splitlines()]


def results_of(run_dir):
    return json.loads((run_dir / "results.json").read_text())


def test_a_sar_agent_meets_the_suites_of_ear_once(run):
    checkpoint = (run / "checkpoint.pt").read_bytes()
    records = play(run, "clean", "color_hard", "video_easy")
    assert [(r["suite"], r["step"], r["stand_in"]) for r in records] == [
        ("clean", 8, False),
        ("color_hard", 8, False),
        ("video_easy", 8, True),
    ]
    assert results_of(run)["eval"] == {record["suite"]: record["returns"] for record in records}
    assert play(run, "color_hard", "video_easy") == records
    assert len(play(run, "color_hard", "--episodes", "3")[-1]["returns"]) == 3
    assert (run / "checkpoint.pt").read_bytes() == checkpoint


def test_it_reproduces_the_final_test_of_the_script(run):
    by_script, by_tool = play(run, "clean", "--force")
    assert by_tool == by_script


def test_a_stand_in_is_tested_again_when_the_data_arrives(run, tmp_path):
    play(run, "video_easy", "video_hard")
    (clip := tmp_path / "data" / "video_easy" / "clip").mkdir(parents=True)
    iio.imwrite(clip / "0.png", np.full((8, 8, 3), 200, np.uint8))
    records = play(run, "video_easy", "video_hard", "--data-dir", str(tmp_path / "data"))
    about = results_of(run)["data"]["eval"]
    assert (about["video_easy"]["stand_in"], about["video_hard"]["stand_in"]) == (False, True)
    assert play(run, "video_easy", "video_hard", "--data-dir", str(tmp_path / "data")) == records


def test_an_unfinished_run_is_tested_at_its_checkpoint(run):
    (run / "results.json").unlink()
    assert [record["suite"] for record in play(run, "clean", "camera:0.1")] == ["clean", "camera:0.1"]
    assert not (run / "results.json").exists()


def test_the_floor_is_played_and_kept_apart_from_the_agent(run):
    assert len(play(run, "clean", "--random")) == 1
    results = results_of(run)
    floor = results["random"]["clean"]["returns"]
    assert floor != results["eval"]["clean"]
    assert len(floor) == 2 and all(0 < score <= 24 for score in floor)  # at most 1 for each control step


def test_doing_nothing_is_a_second_floor(run):
    play(run, "clean", "--idle", "--random")
    results = results_of(run)
    assert results["idle"]["clean"]["returns"] == pytest.approx([24, 24], abs=0.3)  # the pole starts upright
    assert max(results["random"]["clean"]["returns"]) < 23.5  # and force costs reward


def test_the_arithmetic_of_an_update_grows_with_the_batch_and_the_views():
    def flops(algo, batch_size=8):
        learner = small(sac_dmc_baselines, algo=algo, batch_size=batch_size, preset="sar")
        return evaluate.flops_per_update(sac_dmc_baselines, learner, ((9, 21, 21), 2))

    forward = 2 * 8 * 9 * 8 * (9 * 10**2 + 8 * 8**2 + 8 * 6**2)  # the three convolutions, on a batch
    assert 4 * forward < flops("drq") < 6 * forward  # three passes, and a backward one that skips the pixels
    assert flops("drq", 16) == 2 * flops("drq") and flops("drq") < flops("sada") < flops("madi")


def test_costs_of_darl_have_the_parameters_of_sar_table_3(tmp_path):
    ppo_procgen_baselines.main([*PROCGEN.split(), "--run-dir", str(tmp_path)])
    play(tmp_path, "test", "--cost", "--episodes", "1")
    cost = results_of(tmp_path)["cost"]
    assert (round(cost["parameters"] / 1e6, 3), round(cost["acting_parameters"] / 1e6, 3)) == (0.678, 0.626)
    assert {"seconds_per_iteration", "seconds_per_test", "seconds_per_episode"} < cost.keys()


def test_bad_input_is_named_and_changes_nothing(run, tmp_path):
    before = (run / "evaluations.jsonl").read_bytes(), results_of(run)
    with pytest.raises(SystemExit, match="unknown suite 'colour'"):
        play(run, "color_easy", "colour")
    with pytest.raises(SystemExit, match="no checkpoint"):
        play(tmp_path, "clean")
    with (run / ".lock").open("w") as lock, pytest.raises(SystemExit, match="another process"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        play(run, "color_easy")
    (run / "checkpoint.pt").write_bytes(b"cut")
    with pytest.raises(SystemExit, match="damaged"):
        play(run, "color_easy")
    assert ((run / "evaluations.jsonl").read_bytes(), results_of(run)) == before
