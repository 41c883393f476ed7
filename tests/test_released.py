"""Programs written against each release, and the runs that it stored, keep working."""

import functools
import importlib
import inspect
import json
import re
import shutil
import types

import pytest
import torch
from helpers import ROOT, SCRIPTS, TINY_PPO, close, every_script, flat, is_ppo, toy_flags, train, weights

from benchmark import launch, runs

FIXTURES = ROOT / "tests/fixtures"
NAMES = {
    (path.parent.name, line.split(": ")[0]): line.split(": ")[1].split(", ")
    for path in sorted(FIXTURES.glob("*/names.txt"))
    for line in path.read_text().splitlines()[1:]
}


@pytest.mark.parametrize("release, module", NAMES)
def test_every_released_name_takes_the_calls_that_it_took(release, module):
    for name, listed in (re.fullmatch(r"([\w.]+)(?:\((.*)\))?", item).groups() for item in NAMES[release, module]):
        thing = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if listed is not None:
            signature, old = inspect.signature(thing), listed.split()
            positional = [p.name for p in signature.parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
            assert positional[: len(old)] == [each.rstrip("=") for each in old], name
            signature.bind(*(each for each in old if not each.endswith("=")))


@pytest.mark.parametrize("method", ["losses", "losses_on", "sac_losses", "gradients", "descend", "update"])
def test_a_method_that_a_subclass_overrides_is_still_called(method, tmp_path, monkeypatch):
    script, calls = SCRIPTS[4], []

    def override(self, *args):
        calls.append(method)
        return getattr(script.Baseline, method)(self, *args)

    monkeypatch.setitem(script.ALGORITHMS, "sac", type("Mine", (script.Baseline,), {method: override}))
    train(script, toy_flags(script) + "--total-timesteps 8", tmp_path)
    assert len(calls) == 8


def test_a_policy_of_ones_own_is_still_given_one_observation_at_a_time():
    script, policy = SCRIPTS[4], types.SimpleNamespace(act=lambda frames: torch.zeros(1, 1).numpy())
    assert script.evaluate(policy, script.make_args(env_id="toys:BoxEnding-v0"), "toys:BoxEnding-v0", 2, 0)[
        "returns"
    ] == [3, 3]


def unpack(name, folder, format=1):
    shutil.unpack_archive(FIXTURES / f"format-{format}/{name}.tar.xz", folder)
    return json.loads((folder / "results.json").read_text())


@every_script
@pytest.mark.parametrize("format", [1, 2])
def test_a_stored_run_still_opens_and_resumes(script, format, tmp_path):
    stored, agent = unpack(script.SCRIPT, tmp_path, format), script.load_agent(tmp_path)
    probe = torch.load(tmp_path / "probe.pt")  # what the agent answered when it was stored
    output = agent.decide(agent.encode(probe["input"]))[0] if is_ppo(script) else agent.act(probe["input"].numpy())
    assert torch.allclose(torch.as_tensor(output), probe["output"], atol=1e-5)
    before = runs.read_run(tmp_path).settings
    results = train(script, f"--resume --total-timesteps {stored['global_step'] + 32}", tmp_path)
    assert results.keys() >= stored.keys() and results["global_step"] == stored["global_step"] + 32
    assert runs.read_run(tmp_path).settings == before | {"total_timesteps": str(results["global_step"])}
    assert not is_ppo(script) or results["args"]["reward_gamma"] == {1: 0.999, 2: 0.99}[format]


@pytest.mark.parametrize("name", [*(script.SCRIPT for script in SCRIPTS), "recipe"])
def test_a_run_of_format_2_goes_on_as_its_release_would_have(name, tmp_path):
    """later.pt has the first layers after that release had trained on, for one rollout or for 8 steps."""
    stored = unpack(name, tmp_path, format=2)
    script = importlib.import_module(stored["script"])
    later, before = torch.load(tmp_path / "later.pt"), weights(script, tmp_path)
    train(script, f"--resume --total-timesteps {64 if is_ppo(script) else 24}", tmp_path)
    # A bias before a BatchNorm has a gradient of pure rounding error, which Adam makes as large as any.
    names = [name for name in later if name.endswith("weight")]
    start, end, expected = (flat(state[n] for n in names) for state in (before, weights(script, tmp_path), later))
    assert close(end - start, expected - start, 0.02)


@pytest.mark.parametrize("algo", ["soda", "vai"])
def test_a_corrected_baseline_goes_on_as_it_began(algo, tmp_path, monkeypatch):
    """later.pt has the encoder after 8 more steps of the first release. VAI's spent first stage is zeroed, for size."""
    script = SCRIPTS[4]
    monkeypatch.setattr(script, "device_and_dtype", lambda _: (torch.device("cpu"), torch.float32))
    unpack(algo, tmp_path)
    later, before = torch.load(tmp_path / "later.pt"), weights(script, tmp_path)
    assert train(script, "--resume --total-timesteps 24", tmp_path)["args"]["revision"] == 1
    start, end = (flat(state[name] for name in later) for state in (before, weights(script, tmp_path)))
    assert close(end - start, flat(later.values()) - start, 0.02)


def test_darl_of_format_1_resumes_without_normalised_features(tmp_path):
    script = SCRIPTS[1]
    assert train(script, TINY_PPO + "--algo darl --total-timesteps 32", tmp_path)["args"]["revision"] == 2
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    del checkpoint["args"]["revision"]
    torch.save(checkpoint | {"format": 1}, tmp_path / "checkpoint.pt")
    assert train(script, "--resume --total-timesteps 64", tmp_path)["args"]["revision"] == 1
    assert runs.format_1_defaults(script.SCRIPT, checkpoint["args"])["revision"] == 1


def test_a_grid_goes_on_with_its_runs_of_format_1(tmp_path):
    stored, script = unpack("ppo_procgen_sar", tmp_path), SCRIPTS[0]
    wanted = vars(script.Args(**stored["args"]))
    assert wanted["reward_gamma"] == 0.99
    launch.check_same(stored, script.SCRIPT, wanted)
    with pytest.raises(launch.RunError, match="reward_gamma 0.999, not 0.99"):
        launch.check_same(stored, script.SCRIPT, wanted, ["--reward-gamma=0.99"])


def test_a_grid_goes_on_with_an_ear_run_from_before_the_new_default(tmp_path):
    stored, script = unpack("sac_dmc_ear", tmp_path, format=2), SCRIPTS[3]
    wanted = stored["args"] | {"inverse_coef": 1.0, "variant": "code", "image_layout": "auto"}
    launch.check_same(stored, script.SCRIPT, wanted)
    resumed = script.parse_args(["--resume", "--run-dir", str(tmp_path), "--variant", "paper"])
    assert resumed.inverse_coef == 0
    stored["args"] |= {"variant": "paper", "image_layout": "auto"}  # a run of today that asked for it
    with pytest.raises(launch.RunError, match="inverse_coef 0.0, not 1.0"):
        launch.check_same(stored, script.SCRIPT, wanted)
