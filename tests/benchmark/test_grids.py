import csv
import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import asdict
from functools import cache
from pathlib import Path
from statistics import fmean

import pytest
import tyro

from benchmark import launch, report, tables
from benchmark.evaluate import read_records
from benchmark.runs import INCIDENTAL, WARM_UP

ROOT = Path(__file__).parents[2]
GRIDS = sorted(path.stem for path in (ROOT / "benchmark").glob("*.sh") if path.stem != "grid")
# Runs, seeds and steps, from the papers.
SIZES = {
    "sar_table1": (8 * 8 * 3, 3, 100_000_000),
    "sar_table2": (5 * 4 * 3, 3, 500_000),
    "sar_table4": (7 * 3, 3, 100_000_000),
    "sar_table_s3": (3 * 8 * 3, 3, 50_000_000),
    "sar_table_s4": (2 * 4 * 3, 3, 500_000),
    "sar_fig_s5": (5 * 4 * 3, 3, 500_000),
    "ear_table2": (7 * 8 * 10, 10, 500_000),
    "ear_table3": (7 * 8 * 10, 10, 500_000),
    "ear_table4": (4 * 2 * 10, 10, 500_000),
    "ear_table5": (11 * 5 * 5, 5, 500_000),
    "ear_table6": (2 * 5 * 5, 5, 500_000),
    "ear_fig5": (7 * 8 * 10, 10, 500_000),
}


def grid(name, *flags, cwd=ROOT, **environment):
    environment = os.environ | {"PYTHON": sys.executable} | environment
    command = [ROOT / "benchmark" / f"{name}.sh", *flags]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)


@cache
def dry_run(name, *flags):
    done = grid(name, "--dry-run", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@cache
def parsed(line):
    (job,) = launch.read_jobs([line])
    return job.commands[0][1]


def commands_of(line):
    """Most commands differ only in their seed and their folder, so the rest of each is parsed once."""
    words = shlex.split(line)
    own = {}
    for flag, kind, filler in ("--seed", int, "1"), ("--run-dir", Path, "run"):
        if flag in words:
            at = words.index(flag) + 1
            own[flag[2:].replace("-", "_")], words[at] = kind(words[at]), filler
    return own["run_dir"].absolute(), [(shlex.split(line)[1:], dataclasses.replace(parsed(shlex.join(words)), **own))]


def jobs_of(name, *flags):
    jobs = {}
    for run_dir, commands in map(commands_of, dry_run(name, *flags)[:-1]):
        jobs.setdefault(run_dir, launch.Job(run_dir)).commands.extend(commands)
    return list(jobs.values())


def learning_settings(job):
    command, settings = job.commands[0]
    return command[0], {name: value for name, value in asdict(settings).items() if name not in INCIDENTAL}


@pytest.mark.parametrize("name", GRIDS)
def test_every_command_parses_and_the_grid_covers_its_table(name):
    jobs = jobs_of(name)
    assert {len(job.commands) for job in jobs} == {2}
    args = tyro.cli(report.Args, args=shlex.split(dry_run(name)[-1])[3:])
    seeds = {job.commands[0][1].seed for job in jobs}
    each = 1 if name == "learning" else len(args.tasks) * len(seeds)  # there, each method has a task of its own
    assert len(jobs) == len(args.methods) * each
    assert len({str(learning_settings(job)) for job in jobs}) == len(jobs)
    if name in SIZES:
        assert (len(jobs), args.seeds, *{job.commands[0][1].total_timesteps for job in jobs}) == SIZES[name]
    if args.paper:
        paper = tables.PAPERS[name]
        assert {method.removesuffix(WARM_UP) for method in paper["methods"].split()} <= set(args.methods)
        rows = {f"{task} {suite}" for task in args.tasks for suite in args.suites}
        assert set(paper["rows"]) <= set(tables.COSTS) if args.costs else set(paper["rows"]) == rows
    assert len(jobs_of(name, "--smoke")) == len(args.methods)


@pytest.mark.parametrize("flags", [(), ("--smoke",)])
def test_grids_that_share_a_folder_agree_on_its_run(flags):
    settings = {}
    for name in GRIDS:
        for job in jobs_of(name, *flags):
            assert settings.setdefault(job.run_dir, learning_settings(job)) == learning_settings(job), name


def test_tables_share_their_runs():
    folders = {name: {job.run_dir for job in jobs_of(name)} for name in GRIDS}
    assert folders["ear_table2"] == folders["ear_table3"] == folders["ear_fig5"]
    assert folders["sar_table2"] == folders["sar_fig_s5"]
    assert len(folders["sar_table1"] & folders["sar_table4"]) == 3 * 3
    assert len(folders["ear_table2"] & folders["ear_table5"]) == 2 * 5 * 5


def test_the_head_to_head_has_ten_methods_and_one_network():
    runs = [job.commands[0][1] for job in jobs_of("head_to_head")]
    assert len({run.algo for run in runs}) == 10
    assert {(run.num_convs, run.feature_dim, run.hidden_dim) for run in runs} == {(11, 100, 1024)}


def test_paths_and_extra_flags_reach_the_scripts_as_typed(tmp_path):
    awkward = "it's $(é) *"
    (tmp_path / awkward / "places").mkdir(parents=True)
    (tmp_path / awkward / "drawerworld").mkdir()
    flags = "--dry-run", "--seeds=1", "--methods", "ear", "--data-dir", awkward, "--runs-dir", f"~/{awkward}/"
    done = grid("ear_table4", *flags, "--", "--wandb-entity", "a;b", cwd=tmp_path, HOME=str(tmp_path), LC_ALL="C")
    export, *commands, _ = done.stdout.splitlines()
    assert shlex.split(export) == ["export", f"DRAWERWORLD_TEXTURES={tmp_path / awkward}/drawerworld"]
    job = launch.read_jobs(commands)[0]
    (_, training), (_, testing) = job.commands
    assert job.run_dir == tmp_path / awkward / "drawerworld" / "DrawerOpen__ear__1"
    assert Path(training.data_dir) == testing.data_dir == tmp_path / awkward
    assert training.wandb_entity == "a;b"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seeds", "0"], "whole number"),
        (["--first-seed", "x"], "--first-seed needs a whole number"),
        (["--methods", "sarr"], "no method 'sarr'"),
        (["--data-dir", "/no/such/folder"], "not a folder"),
        (["--batch-size", "8"], "go after --"),
    ],
)
def test_bad_options_are_named(flags, message):
    done = grid("sar_table2", *flags)
    assert done.returncode == 2 and message in done.stderr and not done.stdout


def test_the_debugging_seed_is_trained_and_reported_apart_from_the_others(tmp_path):
    flags = "--first-seed", "101", "--methods", "drq"
    assert re.findall(r"--seed (\d+)", " ".join(dry_run("finger", *flags, "--seeds", "2"))) == ["101", "102"]
    for chosen, seed in (flags, "101"), (("--methods", "drq", "--seeds", "1"), "1"):
        done = grid("finger", *chosen, "--report-only", "--runs-dir", "benchmark/results", "--out", tmp_path)
        assert done.returncode == 0, done.stderr
        assert {row["seed"] for row in csv.DictReader((tmp_path / "seeds.csv").read_text().splitlines())} == {seed}


def test_two_spellings_are_one_task_and_an_existing_folder_keeps_its_name(tmp_path):
    def folders(*tasks):
        flags = "--seeds", "1", "--methods", "sar", "--runs-dir", str(tmp_path), "--tasks", *tasks
        return re.findall(r"--seed 1 --run-dir \S+/(\S+)__sar__1", grid("sar_table2", "--dry-run", *flags).stdout)

    assert folders("Walker_Walk", "walker:walk", "finger-spin", "finger_spin") == ["walker-walk", "finger-spin"]
    (tmp_path / "sar_control/Finger_Spin__sac__2").mkdir(parents=True)
    assert folders("finger-spin", "a:Task-v0", "a:Task-v1") == ["Finger_Spin", "a_Task-v0", "a_Task-v1"]


def test_a_grid_whose_runs_all_fail_exits_with_the_status_for_that(tmp_path):
    (taken := tmp_path / "smoke/procgen/starpilot__sar__1").mkdir(parents=True)
    (taken / "results.json").write_text("{")
    done = grid("sar_table1", "--smoke", "--methods", "sar", "--runs-dir", tmp_path, "--out", tmp_path)
    assert done.returncode == launch.SOME_FAILED and "damaged" in done.stderr


def test_a_smoke_run_takes_the_devices_default_path():
    assert "compile" not in " ".join(dry_run("ear_table2", "--smoke"))


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_procgen_smoke_run_reaches_the_table(tmp_path):
    flags = "--runs-dir", tmp_path / "my runs", "--out", tmp_path / "out", "--methods", "sar_after_10m"
    done = grid("sar_table_s3", "--smoke", *flags)
    assert done.returncode == 0, done.stderr
    warm_up, final, floor = read_csv(tmp_path / "out" / "scores.csv")
    (path,) = tmp_path.rglob("results.json")
    results = json.loads(path.read_text())
    assert float(final["mean"]) == sum(results["eval"]["test"]) / 2
    assert float(floor["mean"]) == sum(results["random"]["test"]["returns"]) / 2
    assert (warm_up["steps"], final["steps"], final["short"], final["paper"]) == ("64", "128", "True", "30.7 ± 5.3")


def test_control_smoke_run_reaches_the_sweep_and_rebuilds_from_results_alone(tmp_path):
    flags = "--smoke", "--runs-dir", tmp_path / "runs", "--methods", "ear", "--tasks", "Cartpole_Swingup"
    flags += "--suites", "clean", "dmcgb_distracting:0.1"
    done = grid("ear_fig5", *flags, "--episodes", "1", "--out", tmp_path / "first")
    assert done.returncode == 0, done.stderr
    rows = read_csv(tmp_path / "first" / "scores.csv")
    assert [row["stand_in"] for row in rows if row["method"] == "ear"] == ["False", "True"]
    assert {row["task"] for row in rows} == {"cartpole-swingup"}
    assert (tmp_path / "first" / "sweeps.png").stat().st_size > 0
    assert not list(tmp_path.rglob("replay"))

    for path in (tmp_path / "runs").rglob("*"):
        if path.is_file() and path.name != "results.json":
            path.unlink()
    assert grid("ear_fig5", *flags, "--report-only", "--out", tmp_path / "second").returncode == 0
    assert read_csv(tmp_path / "second" / "scores.csv") == rows


def table_rows(text):
    lines = re.sub("[`†]", "", text).splitlines()
    return [re.findall(r"\| *([^|]*?) *(?=\|)", line) for line in lines if line.startswith("| ")]


def test_no_method_of_the_small_task_beats_doing_nothing_on_its_hardest_suites(tmp_path):
    done = grid("generalization", "--report-only", "--runs-dir", "benchmark/results", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    header, *rows = table_rows((tmp_path / "report.md").read_text(encoding="utf-8").split("\n## ")[1])
    for suite in "video_hard", "moderate", "hard":
        means = {row[0]: int(re.match(r"\d+", row[header.index(suite)])[0]) for row in rows}
        assert len(means) == 9 + 2 and max(means, key=means.get) == "doing nothing"


@pytest.mark.parametrize("name, rows", [("finger", 12), ("learning", 25), ("collapse", 4), ("sparse", 4)])
def test_a_documented_table_is_rebuilt_from_the_kept_results(name, rows, tmp_path):
    done = grid(name, "--report-only", "--runs-dir", "benchmark/results", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    rebuilt = table_rows((tmp_path / "report.md").read_text(encoding="utf-8").split("\n## ")[1])  # its first table
    documented = table_rows((ROOT / "docs/results.md").read_text(encoding="utf-8"))
    start = documented.index(rebuilt[1]) - 1  # two tables have the same header
    assert len(rebuilt) == 1 + rows and documented[start : start + len(rebuilt)] == rebuilt


def test_the_documented_headline_and_ranges_are_rebuilt_from_the_kept_results(tmp_path):
    done = grid("finger", "--report-only", "--runs-dir", "benchmark/results", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    header, *rows = table_rows((tmp_path / "report.md").read_text(encoding="utf-8").split("\n## ")[1])
    clean, video = (
        {method: int(re.match(r"\d+", cell)[0]) for method, cell in zip(header[2:-2], row[2:-2], strict=True)}
        for row in rows
        if row[1] in ("clean", "video_hard")
    )
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    headline = re.search(r"On finger-spin, (.*)", readme)[1]
    quoted = {name.lower(): int(score) for name, score in re.findall(r"(\w+) (?:scores )?(\d+)", headline)}
    assert quoted == {method: score for method, score in video.items() if method != "ear_no_losses"}
    recipe = clean.pop("recipe")
    assert f"has {recipe} of 1,000, and the others {min(clean.values())} to {max(clean.values())}." in readme

    ranges = re.search(r"From seed to seed, (.*)", (ROOT / "docs/results.md").read_text(encoding="utf-8"))[1]
    for name in "DrQ", "SAR", "EAR":
        logs = (ROOT / "benchmark/results/finger").glob(f"*__{name.lower()}__?/evaluations.jsonl")
        tests = [[record for record in read_records(log) if record["suite"] == "clean"][-1] for log in logs]
        means = [round(fmean(test["returns"])) for test in tests]
        assert re.search(rf"{name}\D*(\d+ to \d+)", ranges)[1] == f"{min(means)} to {max(means)}"


def test_the_documented_gains_are_rebuilt_from_the_kept_results(tmp_path):
    done = grid("finger", "--report-only", "--runs-dir", "benchmark/results", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    methods, *rows = table_rows((tmp_path / "report.md").read_text(encoding="utf-8").split("\n## ")[2])
    rebuilt = {(method, row[1]): cell for row in rows for method, cell in zip(methods, row, strict=True)}
    text = (ROOT / "docs/results.md").read_text(encoding="utf-8").replace("−", "-")
    header, *documented = table_rows(re.search(r"\| Gain over DrQ.*\n(\|.*\n)+", text)[0])
    assert {"sar", "ear", "recipe"} <= {row[0] for row in documented}
    for method, *cells in documented:
        assert cells == [rebuilt[method, suite] for suite in header[1:]]
