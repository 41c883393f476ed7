"""Timing beside other code. The checkouts here are stand-ins that ask for what the real ones do."""

import json
import os
import sys
import textwrap
from types import SimpleNamespace

import pytest

from benchmark import peers, speed

CLEANRL = """
    import gym
    from procgen import ProcgenEnv

    envs = gym.wrappers.NormalizeReward(ProcgenEnv(num_envs=64, env_name="starpilot"), gamma=0.999)
    assert isinstance(envs.action_space, gym.spaces.Discrete)
    envs.reset()
    while True:
        note(envs.step(np.zeros(64, int))[0])
"""
SAR = """
    from baselines.common.vec_env import VecEnvWrapper, VecNormalize
    from procgen import ProcgenEnv

    class Wrapper(VecEnvWrapper):
        def step_async(self, actions):
            self.venv.step_async(actions)

        def step_wait(self):
            return self.venv.step_wait()

    envs = Wrapper(VecNormalize(venv=ProcgenEnv(num_envs=64), ob=False))
    envs.venv.reset()
    while True:
        note(envs.step(np.zeros(64, int))[0])
"""
DMCGB = {
    "src/train.py": "",
    "src/arguments.py": "def parse_args():\n    return SimpleNamespace(batch_size=2)",
    "src/utils.py": "def ReplayBuffer(*shapes):\n    return SimpleNamespace(add=lambda obs, *rest: note(obs))",
    "src/algorithms/factory.py": """
        def make_agent(obs_shape, action_shape, args):
            action = torch.zeros(action_shape).cuda().cpu().numpy()
            return SimpleNamespace(sample_action=lambda obs: action, update=lambda replay, logger, step: None)
    """,
}
NOTE = """
import json, sys
from types import SimpleNamespace
import numpy as np, torch

def note(obs):
    open("litter", "w").close()
    with open({log!r}, "a") as log:
        print(json.dumps([sys.argv[1:], obs.shape, float(obs.std())]), file=log)
"""


def checkout(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(NOTE.format(log=str(folder / "log")) + textwrap.dedent(text))
    return str(folder)


def test_each_side_is_timed_alone_and_their_first_round_is_not(monkeypatch):
    clock = SimpleNamespace(now=0)
    for module in peers, speed:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    turns = peers.Turns({"ours": lambda: setattr(clock, "now", clock.now + 100)}, steps=2, rounds=2)
    with pytest.raises(peers.Finished):
        for seconds in 1000, 1000, 1, 2, 3, 4, 1000:
            turns.step()
            clock.now += seconds
    assert turns.seconds == {"theirs": [3, 7], "ours": [100, 100]}


@pytest.mark.parametrize(
    "peer, files, batch, flag, shape, rows",
    [
        ("cleanrl", {"cleanrl/ppo_procgen.py": CLEANRL}, 64, "--num-steps 1", [64, 64, 64, 3], ["ppo", "sar"]),
        ("sar", {"train.py": SAR}, 64, "--num_steps 1", [64, 64, 64, 3], ["sar"]),
        ("dmcgb", DMCGB, 2, "--batch_size 2", [9, 84, 84], ["svea"]),
    ],
)
def test_their_code_gets_our_sizes_and_our_simulator(
    tmp_path, monkeypatch, capsys, peer, files, batch, flag, shape, rows
):
    monkeypatch.chdir(tmp_path)
    modules = {name: sys.modules.get(name) for name in ("gym", "procgen", "torchvision")}
    folder = checkout(tmp_path / "their code", files)
    sizes = f"--batch-size {batch} --rounds 1 --updates 1".split()
    peers.main([f"--{peer}", folder, *sizes, "--flags=--update-epochs 1" if batch == 64 else "--flags=--fast-render"])
    steps = [json.loads(line) for line in (tmp_path / "their code/log").read_text().splitlines()]
    assert len(steps) == 2
    assert all(flag in " ".join(argv) and size == shape and spread > 5 for argv, size, spread in steps)
    table = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]
    assert [row[0].strip() for row in table] == rows
    assert all(float(row[4]) == pytest.approx(float(row[2]) / float(row[3]), abs=0.01) for row in table)
    assert os.listdir() == ["their code"] and modules == {name: sys.modules.get(name) for name in modules}


@pytest.mark.parametrize(
    "flags, message",
    [([], "give a checkout"), (["--sar", "nowhere"], "no .*nowhere/train.py"), (["--sar=.", "--rounds=0"], "above 0")],
)
def test_bad_input_is_named(flags, message):
    with pytest.raises(SystemExit, match=message):
        peers.main(flags)
