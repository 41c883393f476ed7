"""Turns run folders into tables (Markdown, LaTeX and CSV) and plots.

python -m benchmark.report runs/ --out reports/mine --curves
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
import tyro

from . import boards, contrast, handouts, plots, tables
from .common import exit_on_error
from .runs import (
    RANDOM,
    WARM_UP,
    Run,
    as_frame,
    end_of_warm_up,
    read_history,
    read_runs,
    separate,
    separate_tests,
    spelling,
)


@dataclass
class Args:
    """Turn run folders into tables and plots."""

    paths: tyro.conf.Positional[tuple[Path, ...]]
    """folders to search for runs; a run needs only its results.json, except for curves and warm-ups"""
    out: Path = Path("reports/report")
    """the folder for report.md, the LaTeX and CSV tables and the plots"""
    methods: tuple[str, ...] = ()
    """the --exp-name of each column, in order; by default all that are found"""
    tasks: tuple[str, ...] = ()
    """the tasks, in order; by default all that are found"""
    suites: tuple[str, ...] = ()
    """the suites, in order; by default all that are found"""
    seeds: int | None = None
    """use only seeds 1 to N"""
    metric: Literal["return", "success"] = "return"
    """what is scored"""
    reference: str | None = None
    """the method whose probability of improvement is given; by default the last"""
    paper: str | None = None
    """a table of the papers to show beside ours, like sar_table1 or ear_table2"""
    note: str | None = None
    """a line to add under each table"""
    curves: bool = False
    """plot the tests made during training"""
    smoothing: float = 0.0
    """the coefficient of the curves' exponential moving average"""
    sweeps: bool = False
    """plot suites like distracting:0.2 over their intensity"""
    warm_ups: bool = False
    """add a column for the end of each --adv-start-step warm-up"""
    costs: bool = False
    """tabulate what `benchmark.evaluate --cost` measured, in place of the scores"""
    leaderboard: bool = False
    """rank the methods on the hard suites, with a row for each, in place of the scores"""
    each_run: bool = False
    """list each run beside both floors, in place of the scores"""
    control: str | None = None
    """give what each method keeps under each shift, and what it adds to this one, in place of the scores"""
    first_seed: int = 1
    """with --seeds N, use only those from this one to N"""


def check(args: Args) -> None:
    if args.paper and args.paper not in tables.PAPERS:
        sys.exit(f"error: unknown --paper {args.paper!r}. Choose from: {', '.join(tables.PAPERS)}.")
    if not 0 <= args.smoothing < 1:
        sys.exit(f"error: --smoothing must be at least 0 and below 1, but it is {args.smoothing}.")
    layouts = args.control is not None, args.costs, args.leaderboard, args.each_run
    if sum(layouts) > 1 or (args.each_run and args.metric != "return"):
        sys.exit("error: choose one of --control, --costs, --leaderboard and --each-run. The last lists only returns.")
    if not args.paths:
        sys.exit("error: name at least one folder of runs.")
    for path in args.paths:
        if not path.expanduser().is_dir():
            sys.exit(f"error: {path} is not a folder. Name a run's folder, or one that holds runs.")


def select(runs: Sequence[Run], args: Args) -> list[Run]:
    tasks = {spelling(task) for task in args.tasks}
    return [
        run
        for run in runs
        if (not args.methods or run.name in args.methods)
        and (not tasks or spelling(run.task) in tasks)
        and (args.seeds is None or args.first_seed <= run.seed <= args.seeds)
    ]


def lay_out(runs: Sequence[Run], scores: pd.DataFrame, args: Args) -> tables.Layout:
    """The columns and rows that were asked for, or else those that were found."""
    found = sorted({*zip(scores.method, scores.name, strict=True), *((run.method, run.name) for run in runs)})
    methods: dict[str, str] = {}
    for name in [*(args.methods or sorted({run.name for run in runs})), RANDOM]:
        methods |= {method: other for method, other in found if other == name + WARM_UP}
        methods |= {method: other for method, other in found if other == name} or {name: name}
    if RANDOM not in scores.method.values:
        del methods[RANDOM]

    spelled = {spelling(run.task): run.task for run in runs}
    tasks = [spelled.get(spelling(task), task) for task in args.tasks] or sorted({run.task for run in runs})
    labels = scores.groupby(["task", "suite"]).row.unique().to_dict()
    rows = []
    for task in dict.fromkeys(tasks):
        for suite in dict.fromkeys(args.suites or scores.suite[scores.task == task]):
            rows += [(task, label, suite) for label in sorted(labels.get((task, suite), [suite]))]
    return tables.Layout(methods, rows, tables.PAPERS.get(args.paper, {}))


def reference_of(layout: tables.Layout, args: Args) -> str:
    columns = [method for method in layout.methods if method != RANDOM]
    matching = [method for method in columns if args.reference in (None, method, layout.methods[method])]
    if not matching:
        print(f"warning: --reference {args.reference} is not in the table, so {columns[-1]} is used.", file=sys.stderr)
    return (matching or columns)[-1]


def report(args: Args) -> str:
    """Writes the report's files, and returns its Markdown."""
    runs, skipped = read_runs(path.expanduser() for path in args.paths)
    runs, repeats = separate(select(runs, args))
    spoiled = [(run, suite) for run in runs for suite in run.spoiled if suite in (args.suites or run.spoiled)]
    skipped += repeats + [f"{run.dir}: its test on {suite} has a return that is not finite" for run, suite in spoiled]
    histories = [(run, read_history(run, skipped)) for run in runs if args.curves or args.warm_ups]
    for line in skipped:
        print(f"skipped {line}", file=sys.stderr)
    if not runs:
        sys.exit(f"error: no finished run under {', '.join(map(str, args.paths))} fits. Train one, or select less.")

    tests = [(run, test) for run in runs for test in run.tests]
    if args.warm_ups:
        tests += [(run, test) for run, history in histories for test in end_of_warm_up(run, history)]
    floors = {(run.task, t["suite"], t["test"]): (run, t | {"random": True}) for run in runs for t in run.random_tests}
    paper = tables.PAPERS.get(args.paper, {})
    scores = as_frame([*tests, *floors.values()], args.metric, paper.get("steps"))
    if scores.empty and args.metric == "success":
        sys.exit("error: these runs record no successes. Use --metric return.")
    scores, notes = separate_tests(scores[scores.suite.isin(args.suites)] if args.suites else scores)
    layout = lay_out(runs, scores, args)
    if not layout.rows:
        sys.exit("error: these runs have no final test. Run benchmark.evaluate on them.")

    if args.costs:
        made = [tables.cost_table(runs, layout)]
    elif args.leaderboard:
        made = [boards.leaderboard(runs, scores, layout, args.metric)]
    elif args.each_run:
        made = [boards.run_list(runs, layout)]
    elif args.control is not None:
        made = [contrast.share_table(boards.with_idle(runs, scores, args.metric), layout)]
        if args.control not in (methods := contrast.trained(layout, scores)):
            sys.exit(f"error: --control {args.control} has no tested run. Choose from: {', '.join(methods)}.")
        made.append(contrast.gain_table(scores, layout, args.control))
    else:
        made = [tables.score_table(scores, layout, args.metric)]
        made.append(tables.aggregate_table(scores, layout, reference_of(layout, args)))
    if paper:
        source = f"Rows marked paper are copied from {paper['title']}; they were not measured here."
        source += "" if args.costs else " The paper's ranks are computed from those figures."
        made[0].notes += [source, *filter(None, [paper.get("note")])]
    out = args.out.expanduser()
    out.mkdir(parents=True, exist_ok=True)
    for table in made:
        table.notes += [*notes, *filter(None, [args.note])]
        tables.write_table(table, out)
    handouts.write_seeds(runs, scores, out / "seeds.csv")
    handouts.write_paper_table(scores, layout, args.metric, [*notes, *filter(None, [args.note])], out / "paper.tex")
    parts = [f"# {paper.get('title', 'Results')}\n", *map(tables.to_markdown, made)]

    figures = {}
    if args.curves:
        history = as_frame(((run, test) for run, tests in histories for test in tests), args.metric, paper.get("steps"))
        floor = scores[scores.method == RANDOM]
        figures["curves"] = plots.curve_points(separate_tests(history)[0], floor, args.smoothing), "agent steps"
    if args.sweeps:
        figures["sweeps"] = plots.sweep_points(scores), "intensity"
    for name, (points, x_label) in figures.items():
        if points.empty:
            parts.append(f"These runs have no tests for {name}.\n")
        else:
            plots.draw(points.sort_values("panel"), list(layout.methods), x_label, args.metric, out / f"{name}.png")
            parts.append(f"![{name}]({name}.png)\n")
    if skipped:
        parts.append("## Skipped\n\n" + "".join(f"- {tables.markdown_text(line)}\n" for line in skipped))
    (out / "report.md").write_text(markdown := "\n".join(parts), encoding="utf-8")
    return markdown


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    check(args)
    with exit_on_error():
        print(report(args))
    print(f"The report is in {args.out.expanduser().absolute()}")


if __name__ == "__main__":
    main()
