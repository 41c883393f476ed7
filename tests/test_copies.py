"""The scripts repeat one another on purpose. Their copies must not drift, and each must stand alone."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, TINY_PPO, is_ppo, start, toy_flags

from benchmark import sections


def test_shared_sections_and_definitions_are_identical(capsys):
    sections.main([])
    assert re.search(r"Runs and checkpoints +\d+ lines  (\w+, ){4}\w+\n", capsys.readouterr().out)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.SCRIPT)
def test_our_own_scripts_count_as_stock(script):
    assert script.code_name() == "stock", "run python -m benchmark.sections --stamp"


@pytest.mark.parametrize(
    "old, new, takers",
    [
        ("def flag(", "NEW = 1\n\n\ndef flag(", 5),
        ("stride=2), nn.ReLU(inplace=True)]", "stride=3)]", 3),
        ("1 / 3 + s", "s", 3),
    ],
    ids=["common section", "family's section", "definition"],
)
def test_drift_is_shown_and_synced(old, new, takers, tmp_path):
    paths = [Path(shutil.copy(script.__file__, tmp_path)) for script in SCRIPTS]
    mine, edited = Path(shutil.copy(paths[3], tmp_path / "sac_dmc_mine.py")), paths[3].read_text().replace(old, new)
    paths[3].write_text(edited)
    with pytest.raises(SystemExit, match="these copies differ"):
        sections.main(["--folder", str(tmp_path)])
    sections.main(["--folder", str(tmp_path), "--sync", "sac_dmc_ear.py"])
    assert paths[3].read_text() == edited and mine.read_text() == Path(SCRIPTS[3].__file__).read_text()
    assert sum(path.read_text() != (ROOT / path.name).read_text() for path in paths) == takers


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
