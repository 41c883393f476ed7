"""A copy that is edited does what the edit says, and the tools load it."""

import json
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, TINY_CONTROL, batch_for, flat, is_ppo, small, toy_flags, train, update

from benchmark import analysis, evaluate, scripts, sections

PPO_SAR, PPO_BASELINES, SAC_SAR, SAC_EAR, SAC_BASELINES = SCRIPTS


def edited(script, folder, *edits, name="mine.py"):
    source = Path(script.__file__).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / name).write_text(source)
    return scripts.load_script(folder / name)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.SCRIPT)
def test_stock_lists_every_default_that_anything_replaces(script):
    assert {name: getattr(script.Args, name) for name in script.STOCK} == script.STOCK
    tasks = ["jumper", "toys:Side-v0"] if is_ppo(script) else ["cartpole-balance", "reacher-easy", "toys:BoxSide-v0"]
    choices = [{"algo": algo} for algo in getattr(script, "ALGORITHMS", ()) if algo not in ("dr", "darl")] or [{}]
    plain = vars(script.Args())
    for given in ({"env_id": task} | choice for task in tasks for choice in choices):
        changed = {name for name, value in vars(script.make_args(**given)).items() if value != plain[name]}
        assert changed - given.keys() <= script.STOCK.keys()


@pytest.mark.parametrize(
    "script, old, new, flags",
    [
        (SAC_EAR, "num_convs: int = 11", 5, "--preset sar"),
        (SAC_EAR, "action_repeat: int = 4", 3, "--env-id cartpole-swingup"),
        (SAC_SAR, "gen_coef: float = 0.01", 0.5, ""),
        (SAC_BASELINES, "aux_learning_rate: float = 1e-3", 0.5, "--algo soda"),
        (PPO_SAR, "adv_coef: float = 0.01", 0.5, ""),
    ],
    ids=lambda value: getattr(value, "SCRIPT", value),
)
def test_an_edited_default_wins_over_presets_and_a_flag_over_it(script, old, new, flags, tmp_path):
    name, mine = old.split(":")[0], edited(script, tmp_path, (old, f"{old.split('=')[0]}= {new}"))
    assert getattr(mine.parse_args(flags.split()), name) == new
    assert getattr(mine.parse_args([*flags.split(), mine.flag(name), "2"]), name) == 2


def test_a_negative_field_and_one_named_no_x_work(tmp_path):
    fields = "    floor: float = -1.0\n    bias: int = 0\n    no_ops: int = 0\n    no_noise: bool = False\n"
    mine = edited(PPO_SAR, tmp_path, ("    # SAR\n", fields))
    args = mine.parse_args(["--bias", "-3", "--no-ops=30", "--no-noise", "--no-mix-styles"])
    assert (args.floor, args.bias, args.no_ops, args.no_noise, args.mix_styles) == (-1, -3, 30, True, False)


HEAD = "        self.adversarial = args.adv_start_step == 0\n"
LOSS = '        losses = {"agent": loss}\n'


@pytest.mark.parametrize(
    "player, loss, message",
    [
        ("", "loss = loss + self.head(log_pi).mean()", "depends on head.weight, which no player trains"),
        ("head", "loss = loss + self.head(log_pi).mean()", "depends on head.weight, which no player trains"),
        ("agent", "pass", "'agent' does not depend on its head.weight"),
        ("", "return {'head': self.head(log_pi).mean()}, logs", "the loss 'head' has no player"),
        ("", "logs['mine'] = self.head(log_pi).mean()", "depends on head.weight, which no player trains"),
    ],
    ids=["no player", "a player with no loss", "no loss", "a loss with no player", "only logged"],
)
def test_a_module_that_would_not_learn_is_refused(player, loss, message, tmp_path):
    added = "        self.head = nn.Linear(num_actions, 1)\n"
    added += f"        self.add_player({player!r}, self.head.parameters(), 1e-3)\n" * bool(player)
    mine = edited(PPO_SAR, tmp_path, (HEAD, HEAD + added), (LOSS, f"        {loss}\n{LOSS}"))
    with pytest.raises(SystemExit, match=message):
        train(mine, toy_flags(mine) + "--total-timesteps 32", tmp_path / "run")


def test_a_module_that_no_checkpoint_would_hold_is_refused(tmp_path):
    added = "        self.add_player('agent', nn.Linear(1, 1).parameters(), 1e-3)\n"
    with pytest.raises(SystemExit, match="no checkpoint would hold"):
        train(edited(PPO_SAR, tmp_path, (HEAD, HEAD + added)), toy_flags(PPO_SAR), tmp_path / "run")


def test_a_second_add_player_adds_to_the_first():
    learner, head = small(SAC_EAR), torch.nn.Linear(2, 1)
    optimizer, old = learner.optimizers["actor"], list(learner.players["actor"])
    learner.add_player("actor", head.parameters(), 0.5)
    before = flat(old), flat(head.parameters())
    learner.descend({"actor": [torch.ones_like(parameter) for parameter in learner.players["actor"]]})
    assert learner.optimizers["actor"] is optimizer
    assert torch.allclose(before[0] - flat(old), torch.tensor(1e-3), atol=1e-6)
    assert torch.allclose(before[1] - flat(head.parameters()), torch.tensor(0.5))


@pytest.mark.parametrize(
    "script, end, settings",
    [
        (PPO_SAR, "        return losses, logs\n\n    def schedule", {"adv_start_step": 99}),
        (SAC_SAR, "        return losses, logs\n\n    def schedule", {"adv_start_step": 99}),
        (
            SAC_EAR,
            "        for name, (weight, term)",
            dict.fromkeys(["aug_strength", "sep_coef", "recon_coef", "ess_coef"], 0),
        ),
    ],
    ids=["sar on ppo", "sar on sac", "ear"],
)
def test_a_term_added_at_the_end_of_the_losses_is_never_skipped(script, end, settings, tmp_path):
    mine = edited(script, tmp_path, (end, f"        logs['mine'] = torch.ones(())\n{end}"))
    learner = small(mine, **settings)
    assert "mine" in update(mine, learner, batch_for(mine, learner))


@pytest.mark.parametrize(
    "script, title",
    [(PPO_BASELINES, title) for title in ("RAD", "MixStyle", "DrAC", "DARL")]
    + [(SAC_BASELINES, title) for title in ("DR", "CURL", "DrQ", "PAD", "SODA", "SVEA", "VAI", "SADA", "MaDi")],
    ids=lambda value: getattr(value, "SCRIPT", value),
)
def test_deleting_a_baselines_section_leaves_a_script_that_runs(script, title, tmp_path):
    text = dict(sections.sections(Path(script.__file__).read_text(), ""))[title, ""]
    mine = edited(script, tmp_path, (text, ""))
    assert train(mine, toy_flags(mine) + "--total-timesteps 9", tmp_path / "run")["eval"]
    with pytest.raises(SystemExit, match="no section for --algo"):
        train(mine, f"--algo {title.lower()}", tmp_path / "other")
    lint = [sys.executable, "-m", "ruff", "check", "--select", "F821", tmp_path / "mine.py"]
    assert subprocess.run(lint).returncode == 0  # no other baseline needs a name that it had


@pytest.mark.parametrize("name", ["mine.py", "sac_dmc_ear.py"])
def test_the_tools_load_the_copys_own_forward_pass(name, tmp_path, monkeypatch, capsys):
    forward = "return self.fac(self.base(obs))"
    mine = edited(SAC_EAR, tmp_path, (forward, forward.replace("obs", "1 - obs")), name=name)
    own = train(mine, TINY_CONTROL + "--total-timesteps 9", run := tmp_path / "run")["eval"]["clean"]
    evaluate.main(["--run-dir", str(run), "--suites", "clean", "camera:0.1", "--episodes", "1", "--force"])
    assert json.loads((run / "results.json").read_text())["eval"]["clean"] == own
    frames = np.full((1, 9, 19, 19), 30, np.uint8)
    assert analysis.load_run(run, "sac_").agent.act(frames) == mine.load_agent(run / "checkpoint.pt").act(frames)
    assert "note:" not in capsys.readouterr().err
    if name != "mine.py":
        assert SAC_EAR.load_agent(run).act(frames) != mine.load_agent(run).act(frames)
        assert "is not the same code" in capsys.readouterr().err
        return
    with pytest.raises(SAC_EAR.RunError, match="belongs to mine.py"):
        SAC_EAR.load_agent(run)
    shutil.move(tmp_path / name, run / name)
    monkeypatch.chdir(run)
    with pytest.raises(evaluate.RunError, match="mine.py, which is gone"):  # code that came with a run is not loaded
        analysis.load_run(run, "sac_")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(shutil.move(run / name, elsewhere / name).parent)
    assert analysis.load_run(run, "sac_").agent.act(frames) == mine.load_agent(run).act(frames)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.SCRIPT)
def test_the_way_from_the_loop_to_the_losses_is_the_documented_one(script, tmp_path, monkeypatch):
    stacks, critic_loss = [], script.critic_loss
    monkeypatch.setattr(
        script, "critic_loss", lambda *x: (stacks.append(traceback.extract_stack()), critic_loss(*x))[1]
    )
    train(script, toy_flags(script) + "--total-timesteps 8", tmp_path)
    names = [frame.name for frame in stacks[0] if frame.filename == script.__file__]
    way = (
        ["update", "update_minibatch", "mean_over_chunks", "losses"]
        if is_ppo(script)
        else ["update", "minimize", "losses"]
    )
    assert names[names.index("train") + 1 : names.index("losses") + 1] == way
