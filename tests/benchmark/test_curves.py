import json

import pandas as pd
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from benchmark import curves
from benchmark.watch import AGENTS


def logged_run(folder, steps, returns, **changes):
    """A shipped PPO agent, as if it had come this far with these episodes."""
    with SummaryWriter(str(folder)) as writer:
        for step, value in returns.items():
            writer.add_scalar("charts/episodic_return", value, step)
    torch.save(torch.load(AGENTS / "ppo/checkpoint.pt") | {"global_step": steps} | changes, folder / "checkpoint.pt")
    return str(folder)


def test_points_are_means_of_finished_windows_and_can_be_drawn_again(tmp_path):
    run = logged_run(tmp_path / "run", 250_000, {64: 1, 100_000: 2, 100_064: 7, 240_000: 99})
    curves.main([run, "--out", str(tmp_path / "new/first.png")])
    points = pd.read_csv(tmp_path / "new/first.csv")
    assert points[["step", "score"]].values.tolist() == [[100_000, 1.5], [200_000, 7]]
    curves.main([str(tmp_path / "new/first.csv"), "--out", str(tmp_path / "second.png")])
    assert (tmp_path / "second.png").read_bytes() == (tmp_path / "new/first.png").read_bytes()


def test_stored_points_and_a_run_that_goes_on_from_them_make_one_curve(tmp_path):
    out = "--out", str(tmp_path / "curve.png")
    curves.main([logged_run(tmp_path / "run", 100_000, {64: 1}), *out])
    more = logged_run(tmp_path / "more", 200_000, {100_064: 7})
    for _ in range(2):
        curves.main([str(tmp_path / "curve.csv"), more, *out])
        assert pd.read_csv(tmp_path / "curve.csv")[["step", "score"]].values.tolist() == [[100_000, 1], [200_000, 7]]


@pytest.mark.parametrize("changes, message", [({"env_id": "maze"}, "published curves for"), ({}, "no point to draw")])
def test_a_run_with_nothing_to_compare_is_named(changes, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        curves.main([logged_run(tmp_path, 640, {64: 1}, **changes), "--out", str(tmp_path / "curves.png")])


def test_sars_curve_on_unseen_levels_takes_the_longest_test_of_each_step(tmp_path):
    run = logged_run(tmp_path / "run", 600_000, {64: 1, 400_000: 2}, algo="sar")
    for folder, returns in ("run", [9]), ("run/weights/500000", [2, 4]):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        record = {"step": 500_000, "suite": "test", "returns": returns}
        (tmp_path / folder / "evaluations.jsonl").write_text(json.dumps(record))
    curves.main([run, "--out", str(tmp_path / "sar.png")])
    assert pd.read_csv(tmp_path / "sar.csv")[["algo", "score"]].values.tolist() == [["sar", 1.5], ["sar unseen", 3]]
