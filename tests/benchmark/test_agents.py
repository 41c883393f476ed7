"""The trained agents that ship, and the tool that shows them."""

import re

import imageio.v3 as iio
import numpy as np
import pytest
import torch
from helpers import ROOT

import ppo_procgen_sar as ppo
import sac_dmc_baselines as sac
from benchmark import evaluate, watch


def test_the_agents_balance_the_pole_for_longer_than_doing_nothing(tmp_path, capsys):
    runs = "--runs", *(str(watch.AGENTS / name) for name in ("sac", "sar", "ear"))
    watch.main([*runs, "--suites", "clean", "moderate", "--size", "40", "--out", str(tmp_path / "new/agents.gif")])
    printed = capsys.readouterr().out
    returns = dict(re.findall(r"(\w+), clean: return (\d+)", printed))
    assert returns.keys() == {"sac", "sar", "ear"} and min(map(int, returns.values())) > 150  # doing nothing has 122
    assert printed.count("moderate (stand-in)") == 3
    frames = iio.imread(tmp_path / "new/agents.gif")
    assert len(frames) > 150 / 12 and frames.shape[1:3] == (3 * (40 + 2 * watch.LINE + 2), 2 * 42)
    assert sum(path.stat().st_size for path in watch.AGENTS.rglob("*")) < 16e6


def test_all_fingers_spin_under_new_colours_and_the_recipes_before_a_video(tmp_path, capsys):
    watch.main(["--suites", "clean", "color_hard", "video_hard", "--out", str(tmp_path / "fingers.gif")])
    printed = capsys.readouterr().out
    assert re.findall(r"(\w+), clean", printed) == ["drq", "sar", "ear", "recipe"]
    clean, recoloured, video = np.array(re.findall(r"return (\d+)", printed), int).reshape(4, 3).T
    assert clean.min() > 200 and recoloured.min() > 50  # a random policy has 0 to 3
    assert video[0] < 40 and video[3] > 100


def test_the_starpilot_agent_earns_its_documented_scores():
    folder, page = watch.AGENTS / "sar_starpilot", (ROOT / "docs/results.md").read_text(encoding="utf-8")
    agent, checkpoint = ppo.load_agent(folder), ppo.read_checkpoint(folder)
    records = {record["suite"]: record for record in evaluate.read_records(folder / "evaluations.jsonl")}
    assert f"agent of step {checkpoint['global_step']:,} ships" in page
    for suite, levels in ("train", "training"), ("test", "unseen"):
        returns = np.array(records[suite]["returns"])
        assert len(returns) == 1000 and records[suite]["weights"] == ppo.checksum_of(agent)
        assert f"{returns.mean():.2f} ± {returns.std(ddof=1) / 1000**0.5:.2f} on {levels}" in page

    stored = np.array(records["test"]["returns"])
    played = ppo.evaluate(agent, ppo.Args(**checkpoint["args"]), "test", 128, seed=0)["returns"]
    assert np.mean(played) == pytest.approx(stored.mean(), abs=4 * stored.std() / 128**0.5)


@pytest.mark.parametrize(
    "flags, message",
    [(["--out", "agents.png"], "in .gif"), (["--suites", "colour"], "unknown suite"), (["--steps", "0"], "--steps")],
)
def test_bad_input_is_named(flags, message):
    with pytest.raises(SystemExit, match=message):
        watch.main(flags)


def test_vais_masks_keep_the_pole_and_little_else():
    agent, rng, frames = sac.load_agent(watch.AGENTS / "vai"), np.random.default_rng(0), []
    with sac.make_env(agent.args, "clean") as env:
        for seed in range(20):
            env.reset(seed=seed)
            over = False
            while not over:
                obs, _, over, *_ = env.step(rng.uniform(-1, 1, 1))
                frames.append(obs[-3:])
    frames = torch.from_numpy(np.stack(frames)).float()
    kept = agent.masked(frames[:, None], torch.float32)[:, 0].sum(1) > frames.sum(1) / 2
    body = frames[:, 0] > frames[:, 2] + 25  # orange, before blue
    pole = body & ((body.sum(2, keepdim=True) >= 4).cumsum(1) == 0)  # above the first row as wide as the cart
    assert pole.sum() > 10 * len(frames)
    assert kept[pole].float().mean() > 0.98 and kept[~body].float().mean() < 0.05
