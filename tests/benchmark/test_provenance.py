"""A score says which code earned it, and the tools keep that."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import SCRIPTS, toy_flags, train

from benchmark import evaluate, export, report, scripts, sections, warm_start
from benchmark.score import RunError, score

PPO, SAC, SUITE = SCRIPTS[0], SCRIPTS[2], "toys:BoxSide-v0"


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def retest(folder, *flags):
    evaluate.main(["--run-dir", str(folder), "--suites", SUITE, "--episodes", "3", *flags])
    return results_of(folder)


@pytest.fixture
def orphan(tmp_path, monkeypatch):
    """A run of an edited copy under our script's own name, whose folder has then been renamed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    source = Path(SAC.__file__).read_text().replace("self.late(self.early(obs))", "self.late(self.early(1 - obs))")
    (path := tmp_path / "project/sac_dmc_sar.py").write_text(source)
    train(scripts.load_script(path), toy_flags(SAC) + "--total-timesteps 10", tmp_path / "run")
    (tmp_path / "project").rename(tmp_path / "renamed")
    return tmp_path / "run"


def test_another_codes_score_replaces_none_unasked_and_is_marked(orphan, capsys):
    before = results_of(orphan)
    assert retest(orphan)["eval"] == train(SAC, "--resume --eval-episodes 4", orphan)["eval"] == before["eval"]
    assert results_of(orphan)["code"] == before["code"] != ["stock"]
    assert retest(orphan, "--force")["data"]["eval"][SUITE]["other_code"] == "stock"
    report.main([str(orphan), "--out", "report"])
    assert "§ Tested with other code" in capsys.readouterr().out


def test_the_tools_find_the_copy_in_the_current_folder(orphan, monkeypatch):
    monkeypatch.chdir("renamed")
    results = retest(orphan)
    assert len(results["eval"][SUITE]) == 3 and "other_code" not in results["data"]["eval"][SUITE]


def test_exporting_and_resuming_keep_the_record_of_the_code(orphan):
    (own,) = results_of(orphan)["code"]
    export.main(["--run-dir", str(orphan), "--out", "agent"])
    assert scripts.other_code(SAC, scripts.open_checkpoint(Path("agent"))) == "stock"
    with pytest.raises(SystemExit, match="must come from the code that trained"):
        export.main(["--run-dir", str(orphan), "--out", "program", "--program"])
    assert train(SAC, "--resume --total-timesteps 12", orphan)["code"] == [own, "stock"]


def test_an_upgrade_of_our_own_script_is_no_other_code(tmp_path, capsys):
    older = sections.stamped(Path(SAC.__file__).read_text() + "# another release\n")
    (path := tmp_path / "sac_dmc_sar.py").write_text(older, newline="\r\n")
    train(scripts.load_script(path), toy_flags(SAC) + "--total-timesteps 10", tmp_path / "run")
    path.unlink()
    shutil.unpack_archive(scripts.ROOT / "tests/fixtures/format-2/sac_dmc_sar.tar.xz", tmp_path / "released")
    assert not scripts.other_code(SAC, scripts.open_checkpoint(tmp_path / "released"))
    assert len(retest(tmp_path / "run")["eval"][SUITE]) == 3 and "warning" not in capsys.readouterr().out


def test_an_export_during_training_takes_one_checkpoint(tmp_path, monkeypatch):
    for seed in 1, 2:
        train(SAC, toy_flags(SAC) + f"--total-timesteps 10 --seed {seed}", tmp_path / str(seed))
    load, first = SAC.load_agent, results_of(tmp_path / "1")

    def save_and_load(folder):
        shutil.copy(tmp_path / "2/checkpoint.pt", tmp_path / "1")
        return load(folder)

    monkeypatch.setattr(SAC, "load_agent", save_and_load)
    export.main(["--run-dir", str(tmp_path / "1"), "--out", str(tmp_path / "agent")])
    assert SAC.checksum_of(load(tmp_path / "agent")) == first["weights"]


def test_a_warm_start_goes_on_from_the_exported_weights_at_their_step(tmp_path):
    before = train(PPO, toy_flags(PPO) + "--total-timesteps 64", tmp_path / "run")
    export.main(["--run-dir", str(tmp_path / "run"), "--out", str(tmp_path / "agent")])
    flags = ["--agent", str(tmp_path / "agent"), "--run-dir", str(tmp_path / "more")]
    warm_start.main(flags)
    assert PPO.read_checkpoint(tmp_path / "more")["weights"] == before["weights"]
    after = train(PPO, "--resume --total-timesteps 96", tmp_path / "more")
    assert after["code"] == ["stock", "warm start at 64", "stock"] and after["weights"] != before["weights"]
    assert PPO.read_checkpoint(tmp_path / "more")["state"]["agent_optimizer"]["state"][0]["step"] == 2
    with pytest.raises(SystemExit, match="is taken"):
        warm_start.main(flags)


@pytest.mark.parametrize("whole", [True, False])
def test_a_warm_start_has_the_generator_and_the_reward_scale_or_warns(whole, tmp_path, capsys):
    trained = train(PPO, toy_flags(PPO) + "--total-timesteps 64", tmp_path / "run")
    export.export(export.Args(tmp_path / "run", tmp_path / "agent", for_warm_start=whole))
    assert PPO.checksum_of(PPO.load_agent(tmp_path / "agent")) == trained["weights"]
    warm_start.warm_start(warm_start.Args(tmp_path / "agent", tmp_path / "more"))
    old, new = (PPO.read_checkpoint(tmp_path / name)["state"] for name in ("run", "more"))
    changed = {name.split(".")[0] for name, tensor in old["learner"].items() if not tensor.equal(new["learner"][name])}
    assert changed == (set() if whole else {"generator"})
    assert (new["normalizer"] == old["normalizer"]) == whole
    assert ("has no generator" in capsys.readouterr().out) != whole
    assert not any("optimizer" in part for part in PPO.read_checkpoint(tmp_path / "agent")["state"])


@pytest.mark.parametrize("agent, message", [("sar", "only PPO"), ("sar_ppo", "only the agent's weights")])
def test_an_export_for_a_warm_start_needs_a_whole_ppo_run(agent, message, tmp_path):
    folder = scripts.ROOT / "benchmark/agents" / agent
    with pytest.raises(SystemExit, match=message):
        export.main(["--run-dir", str(folder), "--out", str(tmp_path / "agent"), "--for-warm-start"])
    assert not (tmp_path / "agent").exists()


def scored(act, folder, suites=(SUITE,), **more):
    return score(act, folder, name="mine", env_id=SUITE, suites=suites, **{"steps": 5e5, "episodes": 3} | more)


def test_the_folder_has_what_score_returned(tmp_path):
    scored(lambda frames: np.ones((len(frames), 1)), tmp_path, seed=np.int64(2))
    returns = scored(lambda frames: -np.ones((len(frames), 1)), tmp_path, seed=2, episodes=2)
    assert results_of(tmp_path)["eval"] == returns and results_of(tmp_path)["global_step"] == 500_000


def test_two_calls_at_once_keep_both_suites(tmp_path):
    both_playing = threading.Barrier(2)

    def call(suite):
        waits = iter([both_playing.wait])
        scored(lambda frames: (next(waits, int)(), np.ones((len(frames), 1)))[1], tmp_path, [suite])

    threads = [threading.Thread(target=call, args=[suite]) for suite in (SUITE, "toys:BoxEnding-v0")]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(results_of(tmp_path)["eval"]) == 2


def test_score_takes_a_path_and_names_the_cure_for_a_tuple(tmp_path):
    (tmp_path / "data/places").mkdir(parents=True)
    with pytest.raises(RunError, match=r"predict\(obs\)\[0\]"):
        scored(lambda frames: (np.ones((len(frames), 1)), None), tmp_path / "run", data_dir=tmp_path / "data")
