"""Lays scores out as tables, beside the papers' figures, and writes them as Markdown, LaTeX and CSV."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tabulate import tabulate

from . import stats
from .runs import RANDOM, Run

PAPERS = json.loads(Path(__file__).with_name("papers.json").read_text(encoding="utf-8"))
MISSING = "–"
MARKS = {
    "†": "† A short run: fewer steps than the paper's.",
    "‡": "‡ Trained or tested on stand-in data, not on the benchmark's own.",
    "§": "§ Tested with other code than that which trained it.",
    MISSING: f"{MISSING} No finished run, or no figure in the paper.",
}
TRAINING_SUITES = ["train", "clean", "Grid"]
# The label of each cost, and its unit.
COSTS = {
    "parameters": ("Trained parameters (millions)", 1e6),
    "acting_parameters": ("Parameters that act (millions)", 1e6),
    "seconds_per_iteration": ("Rollout and update (s)", 1),
    "seconds_per_test": ("Test (s)", 1),
    "seconds_per_episode": ("Test episode (s)", 1),
}


@dataclass
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[str]]
    numbers: pd.DataFrame  # the same in long form and full precision, for CSV
    notes: list[str] = field(default_factory=list)


@dataclass
class Layout:
    """What a table shows, whether or not there is a run for it."""

    methods: dict[str, str]  # each column, and the --exp-name behind it
    rows: list[tuple[str, str, str]]  # task, row label, suite
    paper: dict[str, Any]  # an entry of papers.json, or empty

    def paper_figure(self, row: str, method: str) -> str:
        if row not in self.paper.get("rows", {}):
            return ""
        figures = dict(zip(self.paper["methods"].split(), self.paper["rows"][row].split(), strict=True))
        return figures.get(self.methods[method], "-").strip("-").replace("±", " ± ")


def number(value: float, scale: float) -> str:
    """`value` with the decimals that suit numbers as large as `scale`."""
    return f"{value:.{0 if abs(scale) >= 100 else 1 if abs(scale) >= 20 else 2}f}"


def count(values: pd.Series) -> str:
    """A range of counts, like 500k or 10 to 100."""
    ends = sorted({values.min(), values.max()})
    return " to ".join(f"{n / 1e6:.4g}M" if n >= 1e6 else f"{n / 1e3:.4g}k" if n >= 1e4 else str(n) for n in ends)


def marks(scores: pd.DataFrame) -> str:
    columns = {"†": "short", "‡": "stand_in", "§": "other_code"}
    return "".join(mark for mark, column in columns.items() if column in scores and scores[column].any())


def paper_means(layout: Layout, rows: Sequence[str]) -> pd.DataFrame:
    figures = [[layout.paper_figure(row, method).split(" ")[0] or "nan" for method in layout.methods] for row in rows]
    return pd.DataFrame(figures, columns=list(layout.methods)).astype(float).dropna(axis=1, how="all")


def rank_rows(numbers: pd.DataFrame, layout: Layout) -> list[list[str]]:
    """Average ranks over the shifted suites, or over all where there is no other."""
    shifted = [row for row in layout.rows if row[2] not in TRAINING_SUITES] or layout.rows
    ours = numbers[numbers.method != RANDOM].pivot(index=["task", "suite"], columns="method", values="mean")
    sources = {"ours": ours.dropna(axis=1, how="all").reindex([row[:2] for row in shifted])}
    if layout.paper:
        sources["paper"] = paper_means(layout, [f"{task} {suite}" for task, _, suite in shifted])
    rows = []
    for source, means in sources.items():
        ranks = stats.average_rank(means).dropna()
        cells = [f"{ranks[method]:.2f}" if method in ranks else MISSING for method in layout.methods]
        rows.append(
            ["Average rank", f"{len(means.dropna()) if len(ranks) else 0} of {len(shifted)} rows", source, *cells]
        )
    return rows


def score_table(scores: pd.DataFrame, layout: Layout, metric: str) -> Table:
    """Mean ± sd over seeds for each task, suite and method, as in the papers."""
    cells = dict(iter(scores.groupby(["task", "row", "method"])))
    rows, numbers = [], []
    for task, label, suite in layout.rows:
        present = {method: cells[key] for method in layout.methods if (key := (task, label, method)) in cells}
        scale = max((abs(cell.score.mean()) for cell in present.values()), default=0)
        ours, sizes, paper = [], [], []
        for method in layout.methods:
            figure = layout.paper_figure(f"{task} {suite}", method)
            entry: dict[str, Any] = {"task": task, "suite": label, "method": method, "mean": np.nan, "seeds": 0}
            text = size = MISSING
            if (cell := present.get(method)) is not None:
                mean, sd, seeds = cell.score.mean(), cell.score.std(), len(cell)
                text = number(mean, scale) + f" ± {number(sd, scale)}" * (seeds > 1) + marks(cell)
                size = f"{seeds} × {count(cell.episodes)}" + f", {count(cell.steps)}" * (method != RANDOM)
                entry |= {"mean": mean, "sd": sd, "seeds": seeds, "steps": cell.steps.min()}
                entry |= {"episodes": cell.episodes.min(), "short": cell.short.any(), "stand_in": cell.stand_in.any()}
                entry["other_code"] = cell.other_code.any()
            ours.append(text)
            sizes.append(size)
            paper.append(figure or MISSING)
            numbers.append(entry | {"paper": figure})
        rows.append([task, label, "ours", *ours])
        rows += [["", "", "paper", *paper]] * bool(layout.paper)
        rows.append(["", "", "size", *sizes])
    columns = "task", "suite", "method", "mean", "sd", "seeds", "steps", "episodes", "short", "stand_in", "paper"
    frame = pd.DataFrame(numbers, columns=[*columns, "other_code"]).astype({"steps": "Int64", "episodes": "Int64"})
    what = "Success rate in percent" if metric == "success" else "Episode return"
    notes = [f"{what}: mean ± standard deviation over seeds. Size: seeds × test episodes, agent steps."]
    notes.append("Ranks leave out rows that lack a method with runs, and the training suite where there are others.")
    header = ["Task", "Suite", "", *layout.methods]
    return Table("scores", "Scores", header, rows + rank_rows(frame, layout), frame, notes)


def interval(estimate: stats.Estimate, scale: float) -> str:
    value, low, high = (number(x, scale) for x in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def aggregate_table(scores: pd.DataFrame, layout: Layout, reference: str) -> Table:
    """For each suite, IQM and probability of improvement over the tasks that all its methods have."""
    rows, numbers, normalized = [], [], False
    for label in dict.fromkeys(label for _, label, _ in layout.rows):
        suite = scores[scores.row == label]
        trained = suite[suite.method != RANDOM]
        methods_of = trained.groupby("task").method.nunique()
        tasks = methods_of.index[methods_of == trained.method.nunique()]
        suite = suite[suite.task.isin(tasks)]
        if len(tasks) > 1 and suite.easy.all() and tasks.isin(list(stats.PROCGEN_RANGES)).all():
            low, high = np.array([stats.PROCGEN_RANGES[task] for task in suite.task]).T
            suite, normalized = suite.assign(score=(suite.score - low) / (high - low)), True
        groups = {m: group for m, group in suite.groupby("method") if group.task.nunique() == len(tasks)}
        samples = {m: [runs.to_numpy() for _, runs in group.groupby("task").score] for m, group in groups.items()}
        for method in (method for method in layout.methods if method in groups):
            iqm, chance = stats.interquartile_mean(samples[method]), None
            if reference in samples and method != reference:
                chance = stats.probability_of_improvement(samples[reference], samples[method])
            text = interval(iqm, suite.score.abs().max()) + marks(groups[method])
            versus = interval(chance, 1) + marks(suite[suite.method.isin([method, reference])]) if chance else ""
            size = [len(tasks), len(groups[method])]
            rows.append([label, method, *map(str, size), text, versus])
            flags = groups[method].short.any(), groups[method].stand_in.any()
            numbers.append([label, method, *size, *iqm, reference, *(chance or [np.nan] * 3), *flags])
    columns = ["suite", "method", "tasks", "runs", "iqm", "iqm_low", "iqm_high"]
    columns += ["reference", "p", "p_low", "p_high", "short", "stand_in"]
    notes = [
        "IQM: the mean of the middle half of all runs. Brackets: 95% intervals from a bootstrap of the seeds within"
        " each task. They need two seeds, and are too narrow with few.",
        *["Several Procgen games are pooled on their usual normalised scale, 0 to 1."] * normalized,
    ]
    header = ["Suite", "Method", "Tasks", "Runs", "IQM", f"P({reference} is better)"]
    return Table("aggregates", "Over all tasks", header, rows, pd.DataFrame(numbers, columns=columns), notes)


def cost_table(runs: Sequence[Run], layout: Layout) -> Table:
    """Parameters and times, as `benchmark.evaluate --cost` measured them; the median where there are several seeds."""
    rows, numbers = [], []
    for task in dict.fromkeys(task for task, _, _ in layout.rows):
        of_task = {m: [run for run in runs if (run.task, run.method) == (task, m) and run.cost] for m in layout.methods}
        for key, (label, unit) in COSTS.items():
            values = {m: [run.cost[key] for run in group if key in run.cost] for m, group in of_task.items()}
            medians = {method: np.median(measured) for method, measured in values.items() if measured}
            figures = {method: layout.paper_figure(key, method) for method in layout.methods}
            if medians or any(figures.values()):
                ours = [f"{medians[m] / unit:.3f}" if m in medians else MISSING for m in layout.methods]
                rows.append([task, label, "ours", *ours])
                rows += [["", "", "paper", *(f or MISSING for f in figures.values())]] * any(figures.values())
                numbers += [[task, label, m, medians.get(m, np.nan) / unit, figures[m]] for m in layout.methods]
        sizes = [pd.DataFrame([run.cost | {"steps": run.steps} for run in group]) for group in of_task.values()]
        cells = [f"{len(s)} × {count(s.episodes.astype(int))}, {count(s.steps)}" if len(s) else MISSING for s in sizes]
        rows.append([task, "", "size", *cells])
    frame = pd.DataFrame(numbers, columns=["task", "measure", "method", "value", "paper"])
    notes = ["Size: seeds × test episodes, agent steps. Times compare only within one machine."]
    return Table("costs", "Parameters and time", ["Task", "Measure", "", *layout.methods], rows, frame, notes)


# ---------------------------------------- Formats ----------------------------------------

LATEX = str.maketrans(
    {char: "\\" + char for char in "#$%&_{}"}
    | {char: "{" + char + "}" for char in "[]*"}  # after \\, these would start an argument
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": r"\textless{}", ">": r"\textgreater{}"}
    | {"|": r"\textbar{}", "±": r"$\pm$", "×": r"$\times$", "†": r"\dag{}", "‡": r"\ddag{}", MISSING: "--"}
    | {"§": r"\S{}"}
)
LATEX_ACCENTS = set("\u0300\u0301\u0302\u0303\u0307\u0308\u030a\u030b\u030c\u0327")
MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|january|february|march|april|june|july|august|sept"
MONTH += "|september|october|november|december"
NOT_TEXT = re.compile(rf"[=+@-]|(true|false|(?=.*\d)([\d\s.,:/%$€£()+-]|(?<=[\d.])e|{MONTH}|[ap]m)+)$", re.IGNORECASE)


def markdown_text(text: str) -> str:
    # An underscore inside a word and a bracket that opens no link are plain text already.
    return re.sub(r"[\\`*|<>&$~#]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def latex_char(char: str) -> str:
    """pdfLaTeX stops at a letter that its default fonts lack, so there such a letter shows as its code point."""
    base, *accents = list(unicodedata.normalize("NFD", char))
    if base.isascii() and len(accents) < 2 and set(accents) <= LATEX_ACCENTS or char in "ßæÆøØœŒłŁ—":
        return char
    if char in "αβγδεζηθικλμνξπρστυφχψω":
        return "$\\" + unicodedata.name(char).split()[-1].lower().replace("lamda", "lambda") + "$"
    return rf"\ifdefined\Umathchar {char}\else(U+{ord(char):04X})\fi{{}}"


def latex_text(text: str) -> str:
    return "".join(map(latex_char, unicodedata.normalize("NFC", " ".join(text.split())).translate(LATEX)))


def csv_text(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, and convert text that reads as a number or a date."""
    return f"'{value}" if isinstance(value, str) and NOT_TEXT.match(value.strip()) else value


def all_notes(table: Table) -> list[str]:
    cells = [cell for row in table.rows for cell in row]
    return table.notes + [note for mark, note in MARKS.items() if any(re.search(f"{mark}[‡§]*$", x) for x in cells)]


def to_markdown(table: Table) -> str:
    header, *rows = ([markdown_text(cell) for cell in row] for row in [table.header, *table.rows])
    notes = "".join(f"- {markdown_text(note)}\n" for note in all_notes(table))
    return f"## {table.title}\n\n{tabulate(rows, header, 'github', disable_numparse=True)}\n\n{notes}"


def to_latex(table: Table) -> str:
    header, *rows = ([latex_text(cell) for cell in row] for row in [table.header, *table.rows])
    caption = latex_text(" ".join([f"{table.title}.", *all_notes(table)]))
    body = tabulate(rows, header, "latex_raw", disable_numparse=True)
    return f"\\begin{{table}}\n\\centering\\scriptsize\n\\caption{{{caption}}}\n{body}\n\\end{{table}}\n"


def write_table(table: Table, out: Path) -> None:
    (out / f"{table.name}.tex").write_text(to_latex(table), encoding="utf-8")
    names = table.numbers.select_dtypes(exclude="number").columns.drop("paper", errors="ignore")  # those are figures
    texts = {name: table.numbers[name].map(csv_text) for name in names}
    table.numbers.assign(**texts).to_csv(out / f"{table.name}.csv", index=False)
