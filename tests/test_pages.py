"""Runs the code of the four pages on bringing your own, as it stands there, with tiny sizes added."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as iio
import pandas as pd
import pytest
from helpers import ROOT, SCRIPTS, TINY_PPO, TINY_SAC
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark import plots, scripts


def run_command(words):
    match words:
        case "cp", source, target:
            shutil.copy(source, target)
        case "bash", *_:
            shutil.copytree(ROOT / "benchmark", "benchmark", dirs_exist_ok=True)
            subprocess.run(words, check=True, env=os.environ | {"PYTHON": sys.executable})
        case "python", "-m", tool, *flags:
            importlib.import_module(tool).main(flags + ["--episodes", "1"] * tool.endswith("evaluate"))
        case "python", path, *flags:
            tiny = TINY_PPO if path.startswith("ppo") else TINY_SAC + "--episode-length 24 --fast-render"
            tiny += " --eval-suites clean" * ("cartpole-swingup" in flags)
            folder = f"runs/{len(list(Path().glob('runs/*')))}"
            scripts.load_script(Path(path)).main([*tiny.split(), "--total-timesteps=12", "--run-dir", folder, *flags])
        case _:
            raise AssertionError(f"the page has a command that this test cannot run: {words}")


def apply(diff):
    header, *hunks = re.split(r"(?m)^@@.*\n", diff)
    source = (path := Path(header.split()[1])).read_text()
    for hunk in hunks:
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path.write_text(source)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Follows a page in a folder with the scripts. Returns the results of its runs, by folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for script in SCRIPTS:
        shutil.copy(script.__file__, tmp_path)

    def follow(page):
        variables = {}
        for kind, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
            if name := re.match(r"# (\S+\.(py|sh))\n", code):
                Path(name[1]).parent.mkdir(exist_ok=True)
                Path(name[1]).write_text(code)
                importlib.invalidate_caches()
            elif kind == "python":
                exec(code.replace("episodes=100)", "episodes=1, episode_length=24, fast_render=True)"), variables)
            elif kind == "diff":
                apply(code)
            else:
                for line in code.splitlines():
                    run_command(shlex.split(line, comments=True))
        return {path.parent.name: json.loads(path.read_text()) for path in Path().glob("runs/*/results.json")}

    return follow


def test_my_environment(follow):
    runs = follow("my-environment.md")
    shapes = [scripts.open_checkpoint(Path("runs", name))["spaces"][0] for name in sorted(runs)]
    assert shapes == [(9, 19, 19), (64, 64, 12), (40, 40, 3), (7, 7, 3), (9, 16, 16), (16, 16, 3)]
    assert list(runs["5"]["successes"]) == ["my_envs:Chase-v0", "my_envs:ChaseAtNight-v0"]
    args = SCRIPTS[0].make_args(env_id="my_envs:Chase-v0", env_kwargs='{"light": 0.8}')
    frames = [SCRIPTS[0].make_envs(args, suite, 1, 0).reset().obs for suite in runs["5"]["eval"]]
    assert [sorted(set(frame.flat)) for frame in frames] == [[0, 204, 255], [0, 26, 255]]


def test_my_shift(follow, monkeypatch):
    drawn, draw = [], plots.draw
    monkeypatch.setattr(plots, "draw", lambda points, *rest: (drawn.append(points), draw(points, *rest)))
    results = follow("my-shift.md")["ear"]
    assert drawn[0].groupby("panel").x.agg(sorted).to_dict() == {
        "cartpole-swingup, camera": [0, 0.1, 0.3],
        "cartpole-swingup, my_shifts:Blur-v0": [0, 0.1, 0.3],
    }
    agent = SCRIPTS[3].load_agent("runs/ear")
    clean, sharp, blurred = (
        SCRIPTS[3].evaluate(agent, agent.args, suite, 2, 0)["returns"]
        for suite in ("clean", "my_shifts:Blur-v0:0", "my_shifts:Blur-v0:1")
    )
    assert clean == sharp != blurred and "Blur" in results["data"]["eval"]["my_shifts:Blur-v0:0.1"]["definition"]
    del gym.registry["Blur-v0"], sys.modules["my_shifts"]


def test_my_method(follow):
    runs = follow("my-method.md")
    results, frozen = runs["mine"], scripts.open_checkpoint(Path("runs/pieg"))["state"]["learner"]
    resnet = importlib.import_module("transformers").ResNetModel.from_pretrained("microsoft/resnet-18")
    assert (
        runs["pieg"]["algo"] == "pieg"
        and scripts.open_checkpoint(Path("runs/pieg"))["state"]["actor_optimizer"]["state"]
    )
    assert all(frozen[f"agent.encoder.early.1.{name}"].equal(x) for name, x in resnet.embedder.state_dict().items())
    assert results["args"]["reward_coef"] == 0.5 and list(results["eval"]) == ["clean", "color_hard", "camera:0.1"]
    assert "losses/reward" in EventAccumulator("runs/mine").Reload().Tags()["scalars"]
    head = scripts.open_checkpoint(Path("runs/mine"))["state"]["critic_optimizer"]
    assert all(head["state"][index]["exp_avg"].any() for index in head["param_groups"][1]["params"])
    scores = pd.read_csv("reports/smoke/mine/scores.csv").set_index(["method", "suite"])
    assert scores["mean"]["mine", "color_hard"] > 0 and Path("reports/factorization.png").is_file()


def test_my_agent(follow):
    follow("my-agent.md")
    scores = pd.read_csv("reports/both/scores.csv").set_index("method")
    assert scores["mean"]["ear"] > 0 and 0 < scores["mean"]["idle"] < 1  # left alone, the pole hangs
    assert Path("agents/ear/checkpoint.pt").stat().st_size < Path("runs/ear/checkpoint.pt").stat().st_size / 5
    video = iio.imread(next(Path("agents/ear/videos").iterdir()), plugin="pyav")
    assert video.shape == (3, 480, 480, 3) and len({row.tobytes() for row in video[0]}) > 100  # not 19 rows, enlarged
    alone = "import torch; print(torch.export.load('policy.pt2').module()(torch.zeros(5, 9, 19, 19).byte()).shape)"
    done = subprocess.run([sys.executable, "-c", alone], cwd="agents/ear", capture_output=True, text=True)
    assert "[5, 1]" in done.stdout, done.stderr
    with pytest.raises(SystemExit, match="An exported agent has only weights"):
        SCRIPTS[3].main(["--resume", "--run-dir", "agents/ear"])
