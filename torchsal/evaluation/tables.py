"""Scores as a table for the terminal, Markdown or LaTeX, and as CSV. Names in them stay text."""

import contextlib
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from torchsal.errors import printable
from torchsal.io.writing import Guard, new_file

Row = dict[str, str | float]
Scores = dict[str, dict[str, dict[str, float]]]
"""Figures by method and then by data set. A lone data set has the name ""."""

HEADINGS = {
    "precision": "P",
    "recall": "R",
    "f_measure": "F",
    "auc": "AUC",
    "max_f": "maxF",
    "mae": "MAE",
    "iou": "IoU",
    "s_measure": "S",
    "e_measure": "E",
    "weighted_f": "wF",
    "boundary_iou": "bIoU",
    "mean_f": "meanF",
    "adaptive_f": "adpF",
    "max_e": "maxE",
    "adaptive_e": "adpE",
}
ONE_SET = tuple(HEADINGS)[:11]
SEVERAL_SETS = "max_f", "mae", "iou", "s_measure"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {char: f"\\{char}" for char in "&%$#_{}"}


def as_text(scores: Scores, metrics: Sequence[str]) -> str:
    """Lay out one row for each method."""
    sets = list(next(iter(scores.values())))
    columns = [(name, key) for name in sets for key in ("images", *metrics)]
    headings = [printable(f"{name} {HEADINGS.get(key, key)}".strip()) for name, key in columns]
    table = Table("maps", *headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for method, by_set in scores.items():
        table.add_row(printable(method), *(f"{by_set[name][key]:.{3 * (key != 'images')}f}" for name, key in columns))
    # Wider than any terminal, so that no figure is cut short.
    console = Console(width=10_000, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        console.print(table)
    return captured.get().rstrip("\n")


def as_markdown(scores: Scores, metrics: Sequence[str]) -> str:
    """Do as `as_text`, with the best of each column in bold."""

    def escaped(name: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~!])", r"\\\1", printable(name))

    headings = [f"{escaped(name)} {HEADINGS[key]}".strip() for name in next(iter(scores.values())) for key in metrics]
    rows = [["Method", *headings], ["---", *["---:"] * len(headings)], *_rows(scores, metrics, escaped, "**{}**")]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def as_latex(scores: Scores, metrics: Sequence[str]) -> str:
    """Do as `as_markdown`, as a tabular for the package booktabs."""

    def escaped(name: str) -> str:
        return "".join(_LATEX.get(char, char) for char in printable(name))

    sets = list(next(iter(scores.values())))
    groups = [["", *(rf"\multicolumn{{{len(metrics)}}}{{c}}{{{escaped(name)}}}" for name in sets)]] if any(sets) else []
    headings = [*groups, ["Method", *(HEADINGS[key] for _ in sets for key in metrics)]]
    head, body = (
        [" & ".join(row) + r" \\" for row in rows]
        for rows in (headings, _rows(scores, metrics, escaped, r"\textbf{{{}}}"))
    )
    start = rf"\begin{{tabular}}{{l{'c' * len(sets) * len(metrics)}}}"
    return "\n".join([start, r"\toprule", *head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


LAYOUTS = {"text": as_text, "markdown": as_markdown, "latex": as_latex}


@contextlib.contextmanager
def csv_rows(path: Path, guard: Guard) -> Iterator[Callable[[Row], None]]:
    """Give a function that writes a row. The file appears only once all have been written."""
    with new_file(path, guard) as file:

        def write(row: Row) -> None:
            cells = [_as_text(value) if isinstance(value, str) else f"{value:.6f}" for value in row.values()]
            csv.writer(text := io.StringIO()).writerows([list(row), cells] if file.tell() == 0 else [cells])
            file.write(text.getvalue().encode())

        yield write


def _rows(scores: Scores, metrics: Sequence[str], escaped: Callable[[str], str], bold: str) -> list[list[str]]:
    rows = [[escaped(method)] for method in scores]
    for name in next(iter(scores.values())):
        for key in metrics:
            cells = [f"{by_set[name][key]:.3f}" for by_set in scores.values()]
            best = (min if key == "mae" else max)(cells) if len(cells) > 1 else None
            for row, cell in zip(rows, cells, strict=True):
                row.append(bold.format(cell) if cell == best else cell)
    return rows


def _as_text(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name)
