import itertools
import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from benchmark import plots, report, stats, tables


def write_run(root, name, seed, scores, task="walker-walk", steps=500_000, stand_in=False, extra=None, **args):
    """A results.json whose two episodes on each suite average to its score."""
    folder = root / str(len(list(root.glob("*"))))
    folder.mkdir(parents=True)
    about = {suite: {"definition": suite, "data": "noise" * stand_in, "stand_in": stand_in} for suite in scores}
    results = {"format": 1, "script": "sac_dmc_ear", "algo": "ear", "env_id": task, "seed": seed, "global_step": steps}
    results["args"] = {"exp_name": name, "env_id": task, "seed": seed, "total_timesteps": steps, "run_dir": str(folder)}
    results["args"] |= {"gamma": 0.99} | args
    results |= {"data": {"training": None, "eval": about}, "successes": {}}
    results["eval"] = {suite: [score - 1, score + 1] for suite, score in scores.items()}
    (folder / "results.json").write_text(json.dumps(results | (extra or {})))
    return folder


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs é"


@pytest.fixture
def make(runs, tmp_path):
    """Runs the tool. Returns the rows of its Markdown tables, as lists of cells."""

    def make(*flags):
        report.main([f"{runs}/", "--out", str(tmp_path), *flags])
        lines = (tmp_path / "report.md").read_text().splitlines()
        return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines if line[:2] == "| "]

    return make


def test_cells_have_mean_sd_size_marks_floor_and_the_papers_figure(runs, make, tmp_path):
    floor = {"suite": "color_hard", "definition": "color_hard", "data": "", "stand_in": False, "returns": [30, 50, 40]}
    for seed, score in enumerate([100, 200, 600], 1):
        write_run(runs, "ear", seed, {"color_hard": score}, extra={"random": {"color_hard": floor}})
    write_run(runs, "ear", 4, {"color_hard": 1000})
    write_run(runs, "sac", 1, {"color_hard": 50}, steps=20_000)
    write_run(runs, "sac", 1, {"color_hard": 70}, task="cheetah-run", steps=20_000, stand_in=True)
    flags = "--methods", "sac", "pad", "ear", "--tasks", "Walker_Walk", "cheetah-run", "--seeds", "3"
    rows = make("--paper", "ear_table2", *flags)
    assert rows[:5] == [
        ["Task", "Suite", "", "sac", "pad", "ear", "random policy"],
        ["walker-walk", "color_hard", "ours", "50†", "–", "300 ± 265", "40"],
        ["", "", "paper", "414 ± 74", "468 ± 47", "922 ± 37", "–"],
        ["", "", "size", "1 × 2, 20k", "–", "3 × 2, 500k", "1 × 3"],
        ["cheetah-run", "color_hard", "ours", "70.0†‡", "–", "–", "–"],
    ]
    assert rows[7] == ["Average rank", "1 of 2 rows", "ours", "2.00", "–", "1.00", "–"]
    for name in ("report.md", "scores.tex"):
        text = (tmp_path / name).read_text()
        assert "copied from EAR Table 2" in text and "stand-in data" in text and "A short run" in text
    numbers = pd.read_csv(tmp_path / "scores.csv").set_index(["task", "method"]).loc["walker-walk"]
    assert numbers.sd["ear"] == pytest.approx(70_000**0.5) and np.isnan(numbers["mean"]["pad"])


def test_runs_with_other_settings_or_data_are_never_averaged(runs, make):
    write_run(runs, "ear", 1, {"video": 100})
    write_run(runs, "ear", 2, {"video": 200}, gamma=0.9)
    write_run(runs, "ear", 3, {"video": 400}, stand_in=True)
    header, real, _, stand_in, *_ = make()
    assert header[3:] == ["ear [gamma=0.99]", "ear [gamma=0.9]"]
    assert (real[1:], stand_in[1:]) == ([r"video \#1", "ours", "100", "200"], [r"video \#2", "ours", "400‡", "–"])


def test_only_what_the_papers_tune_for_each_task_may_differ_between_tasks(runs, make):
    write_run(runs, "sar", 1, {"clean": 1}, adv_coef=0.1, cuda=True)
    write_run(runs, "sar", 1, {"clean": 1}, task="cheetah-run", adv_coef=0.01, cuda=False)
    assert make()[0][3:] == ["sar"]
    write_run(runs, "sar", 1, {"clean": 1}, task="finger-spin", adv_coef=0.01, gamma=0.5)
    assert make()[0][3:] == ["sar [gamma=0.5]", "sar [gamma=0.99]"]


def test_damaged_unfinished_and_repeated_runs_are_named_and_skipped(runs, make, capsys):
    write_run(runs, "ear", 1, {"clean": 100})
    bad = [write_run(runs, "ear", 1, {"clean": 900}), write_run(runs, "ear", 2, {"clean": float("nan")})]
    bad += [write_run(runs, "ear", 5, {"clean": 1}, steps=steps) for steps in (float("inf"), float("nan"), 10**400)]
    for content in (b"{", b"[]", b"\xff\xfe\xfd", b'{"format": 3}'):
        bad.append(write_run(runs, "ear", 3, {}))
        (bad[-1] / "results.json").write_bytes(content)
    bad.append(write_run(runs, "ear", 4, {}))
    (bad[-1] / "results.json").rename(bad[-1] / "checkpoint.pt")
    assert make()[1][3:] == ["100"]
    errors = capsys.readouterr().err
    assert all(f"skipped {folder}:" in errors for folder in bad)


def test_names_stay_text_in_every_format(runs, make, tmp_path):
    name = "=a|b_ <i>$\\x$ & [c](d) 50%\n*é*"
    write_run(runs, name, 1, {"distracting:0.1": 1, "distracting:0.2": 2})
    assert make("--sweeps")[0][3:] == [r"=a\|b\_ \<i\>\$\\x\$ \& [c\](d) 50% \*é\*"]
    latex = r"=a\textbar{}b\_ \textless{}i\textgreater{}\$\textbackslash{}x\$ \& {[}c{]}(d) 50\% {*}é{*}"
    assert latex in (tmp_path / "scores.tex").read_text()
    assert set(pd.read_csv(tmp_path / "scores.csv").method) == {f"'{name}"}
    assert (tmp_path / "sweeps.png").exists()  # as mathematics, \x would not parse


def test_a_nan_spoils_only_its_own_suite(runs, make, capsys):
    write_run(runs, "ear", 1, {"clean": 100, "hard": float("nan")})
    assert make("--suites", "clean")[1][1:] == ["clean", "ours", "100"] and not capsys.readouterr().err
    assert make()[1][1:] == ["clean", "ours", "100"] and "its test on hard" in capsys.readouterr().err


def test_a_name_that_reads_as_a_number_or_a_date_stays_text_in_the_csv(runs, make, tmp_path):
    marked, plain = ["1e-4", "001", "1-2", "3/4", "10:30", "5%", "TRUE", "mar-1"], ["e1", "sar-2", "lr1e-4", "may"]
    for name in marked + plain:
        write_run(runs, name, 1, {"clean": 1})
    make()
    for table in "scores", "aggregates":
        assert set(pd.read_csv(tmp_path / f"{table}.csv").method) == {*plain, *(f"'{name}" for name in marked)}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_tables_compile_with_any_name(runs, make, tmp_path):
    for name in "café_e\u0301ß", "λ=0.1 ς Ω", "基线 ð ę 🙂", "a&b #1 [x] ^~\\ 5%":
        write_run(runs, name, 1, {"clean": 1}, stand_in=True, steps=5)
    make("--note", "naïve — 注")
    document = r"\documentclass{article}\begin{document}\input{scores}\input{aggregates}\end{document}"
    done = subprocess.run(["pdflatex", "-halt-on-error", document], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout.decode(errors="replace")


def test_drawerworld_reports_success_rates_by_texture(runs, make):
    task, suite = (f"benchmark.drawerworld:DrawerClose-{texture}-v0" for texture in ("Grid", "Wood"))
    write_run(runs, "vai", 1, {suite: 5}, task=task, extra={"successes": {suite: [True, False]}})
    rows = make("--metric", "success", "--paper", "ear_table4")
    assert rows[1:3] == [["DrawerClose", "Wood", "ours", "50.0"], ["", "", "paper", "70 ± 6"]]


def test_costs_stand_beside_the_papers(runs, make):
    cost = {"episodes": 10, "acting_parameters": 2_673_390, "seconds_per_episode": 0.5}
    write_run(runs, "ear", 1, {"clean": 1}, extra={"cost": cost})
    rows = make("--costs", "--paper", "ear_table1", "--methods", "ear", "pad")
    assert [row[3:] for row in rows[1:5]] == [["2.673", "–"], ["2.55", "2.54"], ["0.500", "–"], ["0.72", "4.13"]]


def test_curves_and_sweeps_plot_the_recorded_tests(runs, make, monkeypatch):
    folder = write_run(runs, "sar", 1, {"clean": 30, "distracting:0.5": 10, "color_hard": 20})
    record = {"suite": "clean", "definition": "clean", "data": None, "stand_in": False}
    tests = [(100, 999), (100, 0), (200, 30)]  # the first was repeated after a resume
    lines = [json.dumps(record | {"step": step, "returns": [score]}) for step, score in tests]
    (folder / "evaluations.jsonl").write_text("\n".join(lines))
    drawn, draw = [], plots.draw
    monkeypatch.setattr(plots, "draw", lambda points, *rest: (drawn.append(points), draw(points, *rest)))
    make("--curves", "--smoothing", "0.5", "--sweeps")
    curve, sweep = (dict(zip(points.x, points.score, strict=True)) for points in drawn)
    assert curve == {100: 0, 200: pytest.approx((0.5 * 0 + 30) / 1.5)}
    assert sweep == {0: 30, 0.5: 10}


def test_procgen_games_are_pooled_on_the_normalised_scale(runs, make):
    for seed in (1, 2):
        write_run(runs, "sar", seed, {"test": 64}, task="starpilot", distribution_mode="easy")
        write_run(runs, "sar", seed, {"test": 5}, task="maze", distribution_mode="easy")
    assert make()[-1][:5] == ["test", "sar", "2", "4", "0.50 [0.50, 0.50]"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--paper", "table9"], "sar_table1"),
        (["--methods", "x"], "no finished run"),
        (["--metric", "success"], "no succ"),
    ],
)
def test_bad_requests_are_named(runs, make, flags, message):
    write_run(runs, "ear", 1, {"clean": 1})
    with pytest.raises(SystemExit, match=message):
        make(*flags)


def test_iqm_drops_the_outer_quarters_and_resamples_within_tasks():
    assert stats.interquartile_mean([np.array([-99.0, 0, 1, 2]), np.array([3.0, 10, 50, 999])]).value == 4
    # Tasks without spread leave nothing to resample, however far apart they are.
    assert stats.interquartile_mean([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)
    # For a unit normal, the IQM of n draws has a standard error of 1.093 / sqrt(n).
    _, low, high = stats.interquartile_mean([np.random.default_rng(0).normal(size=900)])
    assert high - low == pytest.approx(2 * 1.96 * 1.093 / 30, rel=0.15)


def test_probability_of_improvement_counts_pairs_within_each_task():
    rng = np.random.default_rng(0)
    xs, ys = [rng.integers(5, size=n) for n in (3, 7)], [rng.integers(4, size=n) for n in (6, 4)]
    pairs = [itertools.product(x, y) for x, y in zip(xs, ys, strict=True)]
    value, low, high = stats.probability_of_improvement(xs, ys)
    assert value == pytest.approx(np.mean([np.mean([(a > b) + (a == b) / 2 for a, b in task]) for task in pairs]))
    assert low < value < high


def paper_means(name):
    paper = tables.PAPERS[name]
    layout = tables.Layout({method: method for method in paper["methods"].split()}, [], paper)
    return tables.paper_means(layout, list(paper["rows"])).set_axis(list(paper["rows"]))


def test_our_rank_of_the_papers_figures_is_the_papers_rank():
    first = stats.average_rank(paper_means("sar_table1"))
    assert first.tolist() == pytest.approx([4.9, 5.8, 4.8, 3.1, 4.5, 3.9, 4.5, 2.9], abs=0.051)
    second = stats.average_rank(paper_means("sar_table2").filter(regex="moderate|hard", axis=0))
    assert second.tolist() == [2.125, 4.625, 3.125, 3.625, 1.25]


@pytest.mark.parametrize(
    ("name", "leads"),
    [
        ("ear_table2", [103, 8, 47, 7, 18, -31, 108, 31]),
        ("ear_table3", [43, 4, 4, 81, 36, -47, 210, 12]),
        ("ear_table4", [0, 0, 6, -6, 2, 42, 2, 0, 0, 9, 16, 0, 28, 0]),
    ],
)
def test_the_figures_of_ear_give_its_column_of_leads(name, leads):
    means = paper_means(name)
    assert (means.pop("ear") - means.max(axis=1)).tolist() == leads


def floors_of(**returns):
    """Both floors on each suite, as benchmark.evaluate stores them."""

    def records(index):
        about = {"data": "", "stand_in": False}
        return {s: about | {"suite": s, "definition": s, "returns": pair[index]} for s, pair in returns.items()}

    return {"random": records(0), "idle": records(1)}


def test_the_leaderboard_ranks_by_the_hard_suites_and_counts_each_task_once(runs, make):
    extra = floors_of(**dict.fromkeys(["clean", "color_hard", "video_hard"], ([10, 30], [150, 150])))
    for name, task, seed, clean, color, video in [
        ("a", "walker-walk", 1, 900, 100, 300),
        ("a", "walker-walk", 2, 900, 300, 500),
        ("a", "cheetah-run", 1, 700, 400, 600),
        ("b", "walker-walk", 1, 500, 500, 500),
        ("b", "cheetah-run", 1, 500, 500, 300),
        ("lacks a task", "walker-walk", 1, 999, 999, 999),
    ]:
        cost = {"cost": {"flops_per_update": 2.5e9}} if name == "a" else {}
        write_run(
            runs, name, seed, {"clean": clean, "color_hard": color, "video_hard": video}, task, extra=extra | cost
        )
    header, *rows = make("--leaderboard")
    assert header == ["Method", "Seeds", "clean", "color_hard", "video_hard", "all hard", "GFLOP"]
    assert [[cell.split(" [")[0] for cell in row] for row in rows] == [
        ["b", "1", "500", "500", "400", "450", "–"],
        ["a", "2", "800", "300", "500", "400", "2.50"],
        ["lacks a task (not ranked)", "1", "–", "–", "–", "–", "–"],
        ["doing nothing", "", "150", "150", "150", "150", "–"],
        ["random policy", "", "20", "20", "20", "20", "–"],
    ]


def test_a_method_keeps_a_share_of_its_own_score_and_adds_to_the_control(runs, make, tmp_path):
    extra = floors_of(clean=([1, 3], [7, 7]), video_hard=([3, 5], [9, 9]))
    for name, seed, scores in [
        ("drq", 1, {"clean": 500, "video_hard": 10}),
        ("drq", 2, {"clean": 700, "video_hard": 50}),
        ("sar", 1, {"clean": 300, "video_hard": 280}),
        ("sar", 2, {"clean": 500, "video_hard": 320}),
        ("ear", 1, {"clean": 200, "video_hard": 100}),
        ("ear", 2, {"clean": 400}),  # its `clean` is no part of the share
        ("stuck", 1, {"clean": 0, "video_hard": 4}),
    ]:
        write_run(runs, name, seed, scores, extra=extra)
    rows = [row[1:] for row in make("--control", "drq", "--methods", "drq", "sar", "ear", "stuck")]
    # With two seeds and equal variances there are 2 degrees of freedom, for which t is 4.303.
    # The standard errors of the differences are 100 √2 and 20 √2.
    assert rows == [
        ["Suite", "drq", "sar", "ear", "stuck", "random policy", "doing nothing"],
        ["clean", "600", "400", "300", "0", "2", "7"],
        ["video_hard", "30 (5%)", "300 (75%)", "100 (50%)", "4", "4", "9"],
        ["", "2 × 500k", "2 × 500k", "2 × 500k", "1 × 500k", "", ""],
        ["Suite", "sar", "ear", "stuck"],
        ["clean", "-200 [-808, 408]", "-300 [-908, 308]", "-600"],
        ["video_hard", "270 [148, 392]", "70", "-26"],
    ]
    assert pd.read_csv(tmp_path / "gains.csv").gain.tolist() == [-200, -300, -600, 270, 70, -26]
    with pytest.raises(SystemExit, match="--control sac has no tested run. Choose from: drq, ear, sar, stuck"):
        make("--control", "sac")


def test_a_gain_has_scipys_welch_interval_and_none_around_constant_scores():
    x, y = np.array([3.0, 9, 4, 20, 7]), np.array([1.0, 2, 4])
    expected = scipy.stats.ttest_ind(x, y, equal_var=False).confidence_interval()
    assert stats.difference(x, y) == pytest.approx((8.6 - 7 / 3, *expected))
    assert stats.difference(np.full(3, 100.0), np.zeros(2)) == (100, 100, 100)


def test_a_run_has_learned_only_if_it_is_clearly_above_both_floors(runs, make):
    write_run(runs, "clear", 1, {"clean": 205}, extra=floors_of(clean=([100, 102], [199, 201])))
    write_run(runs, "close", 1, {"clean": 204})  # 3 standard errors of the difference are 3 √2 = 4.24
    write_run(runs, "no floor", 1, {"clean": 900}, task="cheetah-run")
    assert [[row[0], *row[4:]] for row in make("--each-run")[1:]] == [
        ["clear", "205 ± 1", "101 ± 1", "200 ± 1", "yes"],
        ["close", "204 ± 1", "101 ± 1", "200 ± 1", "no"],
        ["no floor", "900 ± 1", "–", "–", "–"],
    ]


@pytest.mark.parametrize("setting", [{"episode_length": 160}, {"action_repeat": 8}, {"min_reward": 0.6}])
def test_another_task_is_another_row_and_the_report_names_it(setting, runs, make, tmp_path):
    write_run(runs, "ear", 1, {"color_hard": 100})
    write_run(runs, "mine", 1, {"color_hard": 900}, **setting)
    rows = make()
    assert sorted(row[3:] for row in rows if row[2:3] == ["ours"]) == [["100", "–"], ["–", "900"], ["–", "–"]]
    assert "{}={}".format(*next(iter(setting.items()))) in (tmp_path / "report.md").read_text()


def test_data_goes_by_its_content_and_not_by_its_path(runs, make):
    for seed, (path, checksum) in enumerate([("/a", 7), ("/b", 7), ("/b", None), ("/c", 8)], 1):
        about = {"definition": "video", "data": f"9 files from {path}", "stand_in": False, "checksum": checksum}
        data = {"training": about | {"checksum": checksum and 7}, "eval": {"video": about}}
        write_run(runs, "svea", seed, {"video": 100}, extra={"data": data})
    header, _, same, _, other, *_ = make()
    assert header[3:] == ["svea"] and same[3].startswith("3 ×") and other[3].startswith("1 ×")


def test_no_rank_stands_on_a_row_that_lacks_a_method(runs, make):
    write_run(runs, "ear", 1, {"clean": 100, "color_hard": 100})
    write_run(runs, "mine", 1, {"clean": 900})
    assert ["Average rank", "0 of 1 rows", "ours", "–", "–"] in make()
    assert [row[0] for row in make("--leaderboard")[1:]] == ["ear", "mine (not ranked)"]


def test_each_seed_has_a_row_and_the_papers_table_has_the_best_in_bold(runs, make, tmp_path):
    for seed, value in enumerate([100, 200], 1):
        write_run(runs, "ear", seed, {"color_hard": value}, gamma=0.9)
        write_run(runs, "=50% of_it", seed, {"color_hard": value + 200})
    make()
    seeds = pd.read_csv(tmp_path / "seeds.csv").set_index(["method", "seed"])
    assert seeds.score.to_dict() == {("ear", 1): 100, ("ear", 2): 200, ("'=50% of_it", 1): 300, ("'=50% of_it", 2): 400}
    assert seeds.gamma["ear"].tolist() == [0.9, 0.9] and seeds.factorize.all()
    table = (tmp_path / "paper.tex").read_text()
    assert re.findall(r"\\textbf\{(\d+)", table) == ["350"] and r"=50\% of\_it" in table
    assert all(word in table for word in (r"\toprule", r"\midrule", r"\bottomrule", r"\label{tab:scores}"))
