"""The tools, as a project gets them that installs this one."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

from benchmark import cli


def test_a_wheel_gives_one_command_and_no_package_named_benchmark(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "benchmark", source / "benchmark", ignore=shutil.ignore_patterns("__pycache__"))
    for path in *ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md":
        shutil.copy(path, source)
    install = "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--no-build-isolation", "--no-index"
    subprocess.run([sys.executable, *install, "--target", site, source], check=True)
    assert not (site / "benchmark").exists() and (site / "sar_ear/agents/ear/checkpoint.pt").is_file()

    def run(*words):
        command, env = [sys.executable, site / "bin/sar-ear", *words], os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True).stdout

    assert all(f"  {tool} " in run() for tool in ("report", "warm_start"))
    assert "Average rank" in run("report", ROOT / "benchmark/results/learning", "--paper", "ear_table2")


def test_an_unknown_tool_is_named():
    assert {"check", "evaluate", "speed"} <= cli.tools().keys() and "runs" not in cli.tools()
    with pytest.raises(SystemExit, match="unknown tool 'reprot'"):
        cli.main(["reprot"])
