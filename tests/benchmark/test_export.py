"""Exported programs and outside policies, beyond what docs/my-agent.md shows."""

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, batch_for, is_ppo, small

from benchmark import export, score

PPO, EAR, BASELINES = SCRIPTS[0], SCRIPTS[3], SCRIPTS[4]


@pytest.mark.parametrize(
    "script, settings",
    [(PPO, {}), (BASELINES, {"algo": "vai"}), (EAR, {"recipe": True})],
    ids=["ppo", "vai", "recipe"],
)
def test_a_program_answers_as_its_agent_does_at_any_batch_size(script, settings, tmp_path):
    learner = small(script, **settings)
    agent, frames = learner.agent.eval(), batch_for(script, learner).obs
    expected = (
        agent.decide(agent.encode(frames.permute(0, 3, 1, 2)))[0] if is_ppo(script) else agent.act(frames.numpy())
    )
    (tmp_path / "policy.pt2").write_bytes(export.as_program(agent, frames.shape[1:]))
    program = torch.export.load(tmp_path / "policy.pt2").module()
    assert all(torch.allclose(program(frames[:n]), torch.as_tensor(expected[:n]), atol=1e-5) for n in (1, 8))


def test_an_agent_that_acts_in_another_way_is_not_exported():
    agent = small(BASELINES).agent
    agent.act = lambda frames: np.ones((len(frames), 2), np.float32)
    with pytest.raises(export.RunError, match="differs"):
        export.as_program(agent, (9, 21, 21))


@pytest.mark.parametrize("discrete", [False, True])
def test_a_policy_with_a_memory_is_reset_for_each_episode(discrete, tmp_path):
    suite, seen = f"toys:{'' if discrete else 'Box'}Ending-v0", []

    def act(frames):
        seen.append(len(frames))
        return np.zeros(1, int) if discrete else [[0.5]]

    about = {"name": "mine", "env_id": suite, "suites": [suite], "steps": 5, "episodes": 2, "discrete": discrete}
    assert score.score(act, tmp_path, **about, reset=lambda: seen.append("reset")) == {suite: [3, 3]}
    assert seen == ["reset", 1, 1, 1] * 2
    with pytest.raises(score.RunError, match="holds another run"):
        score.score(act, tmp_path, **about, seed=2)


@pytest.mark.parametrize(
    "answer, message", [([0.0], r"must give \(1, 1\)"), ([[np.nan]], "must lie"), ([[2]], "must lie")]
)
def test_a_wrong_action_is_named(answer, message, tmp_path):
    suite = "toys:BoxEnding-v0"
    with pytest.raises(score.RunError, match=message):
        score.score(lambda _: answer, tmp_path, name="mine", env_id=suite, suites=[suite], steps=1, episodes=1)
    assert not list(tmp_path.iterdir())
