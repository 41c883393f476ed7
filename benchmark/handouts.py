"""Two files for use outside the report: each seed's scores for pandas, and a table for a paper."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from .runs import RANDOM, Run
from .tables import MARKS, MISSING, Layout, csv_text, latex_text, marks, number


def typed(text: str) -> object:
    """Runs keep their settings as text."""
    value = {"True": True, "False": False}.get(text, pd.to_numeric(text, errors="coerce"))
    return text if pd.isna(value) else value


def write_seeds(runs: Sequence[Run], scores: pd.DataFrame, path: Path) -> None:
    """A row for each seed on each suite, with the run's folder and all of its settings."""
    columns = ["method", "task", "row", "seed", "score", "steps", "episodes", "stand_in", "other_code", "test"]
    settings = [
        {key: typed(run.settings[key]) for key in sorted(run.settings)}
        | {"method": run.method, "task": run.task, "seed": run.seed, "run_dir": str(run.dir)}
        for run in runs
    ]
    rows = scores[columns].merge(pd.DataFrame(settings), on=["method", "task", "seed"], suffixes=("", "_setting"))
    rows.rename(columns={"row": "suite"}).map(csv_text).to_csv(path, index=False)


def write_paper_table(scores: pd.DataFrame, layout: Layout, metric: str, notes: Sequence[str], path: Path) -> None:
    """Mean ± standard deviation over seeds, with each row's best in bold. It needs the booktabs package."""
    cells, rows = dict(iter(scores.groupby(["task", "row", "method"]))), []
    for task, label, _ in layout.rows:
        present = {method: cells[key] for method in layout.methods if (key := (task, label, method)) in cells}
        means = {method: cell.score.mean() for method, cell in present.items()}
        scale = max(map(abs, means.values()), default=0)
        best = max((mean for method, mean in means.items() if method != RANDOM), default=None)
        texts = {}
        for method, cell in present.items():
            spread = f" ± {number(cell.score.std(), scale)}" if len(cell) > 1 else ""
            text = latex_text(number(means[method], scale) + spread)
            is_best = method != RANDOM and means[method] == best
            texts[method] = (rf"\textbf{{{text}}}" if is_best else text) + latex_text(marks(cell))
        rows.append([*map(latex_text, (task, label)), *(texts.get(m, latex_text(MISSING)) for m in layout.methods)])
    header = [latex_text(text) for text in ("Task", "Suite", *layout.methods)]
    lines = tabulate(rows, header, "latex_raw", disable_numparse=True).splitlines()
    rules = iter([r"\toprule", r"\midrule", r"\bottomrule"])
    body = "\n".join(next(rules) if line == r"\hline" else line for line in lines)
    what = "Success rate in percent" if metric == "success" else "Episode return"
    sentences = [f"{what}: mean ± standard deviation over seeds.", *notes, *(MARKS[mark] for mark in marks(scores))]
    head = rf"\caption{{{latex_text(' '.join(sentences))}}}" + "\n\\label{tab:scores}"
    path.write_text(f"\\begin{{table}}\n\\centering\n{head}\n{body}\n\\end{{table}}\n", encoding="utf-8")
