"""The scripts repeat one another on purpose. Their copies must not drift, and each must stand alone."""

import ast
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, TINY_PPO, is_ppo, start, toy_flags

# Names that the scripts share and rightly define differently.
OWN = {"SCRIPT", "Args", "make_args", "make_learner", "make_control", "training_suite", "AUGMENTATIONS", "ALGORITHMS"}
OWN |= {"Baseline", "PAPER_COEFS", "SAR", "StyleGenerator", "divergence", "color_jitter"}
PER_FAMILY = {"Agent", "Batch", "actor_loss", "critic_loss", "kl_divergence", "train", "evaluate", "canonical_env_id"}
PER_FAMILY |= {"check_suites", "check_args", "PACKAGES", "RESUMABLE"}


def definitions(script):
    for node in ast.parse(Path(script.__file__).read_text()).body:
        match node:
            case (
                ast.FunctionDef(name)
                | ast.ClassDef(name)
                | ast.Assign([ast.Name(name)])
                | ast.AnnAssign(ast.Name(name))
            ):
                yield name, ast.unparse(node)


def test_shared_definitions_are_identical():
    copies = defaultdict(set)
    for script in SCRIPTS:
        for name, source in definitions(script):
            # PAD plays each test episode with a copy of its agent.
            source = re.sub(r" *policy = Adaptation.*\n", "", source).replace("policy.act(", "agent.act(")
            copies[name, name in PER_FAMILY and is_ppo(script)].add(source)
    assert [name for (name, _), sources in copies.items() if len(sources) > 1 and name not in OWN] == []


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.SCRIPT)
def test_a_script_runs_alone_in_an_empty_folder(script, tmp_path):
    flags = TINY_PPO + "--env-id starpilot " if is_ppo(script) else toy_flags(script)
    process = start(shutil.copy(script.__file__, tmp_path), flags + "--total-timesteps 12", tmp_path / "run")
    output = process.communicate()[0]
    assert process.returncode == 0 and (tmp_path / "run/results.json").is_file(), output
    assert "Warning" not in output


@pytest.mark.skipif(sys.version_info < (3, 11), reason="tomllib")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.SCRIPT)
def test_the_header_names_the_projects_dependencies(script):
    import tomllib

    header = re.search(r"# /// script\n(.*?)# ///", Path(script.__file__).read_text(), re.DOTALL)[1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    expected = project["dependencies"] + project["optional-dependencies"]["procgen" if is_ppo(script) else "dmc"]
    expected = [name for name in expected if not (is_ppo(script) and name.startswith("opencv"))]
    assert tomllib.loads(re.sub(r"(?m)^# ", "", header))["dependencies"] == expected
