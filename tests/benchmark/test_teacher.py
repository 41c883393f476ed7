import re

import numpy as np
import pytest

import sac_dmc_ear as ear
from benchmark import teacher, watch

RECIPE = watch.AGENTS / "finger_recipe"


def test_the_teacher_takes_its_mean_action_without_the_student():
    agent = ear.load_agent(RECIPE).requires_grad_(False)
    frames = np.random.default_rng(0).integers(256, size=(2, 6, 42, 42), dtype=np.uint8)
    taught, imitated = teacher.teacher_of(agent).act(frames), agent.act(frames)
    for weight in agent.student.parameters():
        weight.zero_()
    assert np.array_equal(teacher.teacher_of(agent).act(frames), taught)
    assert not np.allclose(agent.act(frames), imitated)


def test_only_the_student_spins_before_a_video(capsys):
    teacher.main(["--run-dir", str(RECIPE), "--suites", "clean", "video_hard", "--episodes", "1"])
    returns = {who: float(x) for who, x in re.findall(r"(.*): return (\S+)", capsys.readouterr().out)}
    assert min(returns["Teacher, clean"], returns["Student, clean"]) > 200  # a random policy has 0 to 3
    assert returns["Teacher, video_hard (stand-in)"] < 50 < returns["Student, video_hard (stand-in)"]


@pytest.mark.parametrize(
    "name, flags, message",
    [
        ("finger_ear", [], "has no student"),
        ("finger_drq", [], "needs one of sac_dmc_ear.py"),
        ("finger_recipe", ["--episodes", "0"], "--episodes must be above 0"),
        ("finger_recipe", ["--suites", "colour"], "unknown suite"),
    ],
)
def test_bad_input_is_named(name, flags, message):
    with pytest.raises(SystemExit, match=message):
        teacher.main(["--run-dir", str(watch.AGENTS / name), *flags])
