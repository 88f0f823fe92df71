"""Writing tables as CSV, Markdown or LaTeX. Labels and names are escaped, so that no format interprets them."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

from sb3_ext.cli.tables import Cell, Interval, Table, shown
from sb3_ext.system.atomic import write_atomically
from sb3_ext.system.spreadsheets import csv_text

# An underscore inside a word, as in dual_ppo, starts no emphasis.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "~": "&#126;", "$": "&#36;"})

_GREEK_NAMES = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau"
_GREEK_NAMES += " upsilon phi chi psi omega"
_LATEX_SIGNS = str.maketrans(
    {
        # pdfLaTeX refuses Greek letters in text, and settings are often named by them.
        **{chr(0x3B1 + index): "o" if name == "o" else f"$\\{name}$" for index, name in enumerate(_GREEK_NAMES.split())},
        **{sign: f"\\{sign}" for sign in "{}$&#_%"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # At the start of a row, they would be arguments of the \\ before it.
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


def _on_one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)


def _csv(table: Table) -> str:
    """Numbers keep all their digits, and each number of an interval or a list has a column."""
    columns: list[list[Cell]] = []
    for index, name in enumerate(table.header):
        cells = [row[index] for row in table.rows]
        if table.holds(Interval, index):
            columns.append([f"{name} low", *(cell.low if isinstance(cell, Interval) else None for cell in cells)])
            columns.append([f"{name} high", *(cell.high if isinstance(cell, Interval) else None for cell in cells)])
        elif table.holds(list, index):
            by_index = zip_longest(*(cell if isinstance(cell, list) else [] for cell in cells))
            columns += [[f"{name} {number}", *values] for number, values in enumerate(by_index, 1)]
        else:
            columns.append([name, *cells])
    return csv_text(zip(*columns, strict=True))


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", _on_one_line(text)).translate(_MARKDOWN_ENTITIES)


def _markdown(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    rule = ["---" if table.holds(str, index) else "---:" for index in range(len(table.header))]
    rows = [line(_markdown_text(shown(cell)) for cell in row) for row in table.rows]
    return "".join([f"{_markdown_text(table.title)}\n\n", line(map(_markdown_text, table.header)), line(rule), *rows])


def _latex_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return re.sub(r"-(?=-)", "-{}", _on_one_line(cell).translate(_LATEX_SIGNS))  # Two hyphens would be a dash.
    if isinstance(cell, Interval):
        return f"{{[}}{_latex_cell(cell.low)}, {_latex_cell(cell.high)}]"
    if isinstance(cell, list):
        return "; ".join(map(_latex_cell, cell))
    if cell is None:
        return ""
    number = re.sub(r"e([-+]\d+)", lambda power: rf" \times 10^{{{int(power[1])}}}", shown(cell))
    return "$" + number.replace(",", "{,}").replace("%", r"\%") + "$"


def _latex(table: Table) -> str:
    """A bare ``tabular``, so that the paper chooses the caption and the placement."""

    def line(cells: Iterable[Cell]) -> str:
        return " & ".join(map(_latex_cell, cells)) + r" \\"

    alignment = "".join("l" if table.holds(str, index) else "r" for index in range(len(table.header)))
    lines = [
        f"% {_on_one_line(table.title)}",
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


_FORMATS = {".csv": _csv, ".md": _markdown, ".tex": _latex}
TABLE_SUFFIXES = tuple(_FORMATS)


def write_tables(tables: Sequence[Table], path: Path) -> list[Path]:
    """Write the tables, and return the files.

    A Markdown file holds all of them. In the other formats, ``path`` holds the first, and each other table is written beside
    it as ``<stem>-<table name>``.
    """
    suffix = path.suffix.lower()
    texts = [_FORMATS[suffix](table) for table in tables]
    if suffix == ".md":
        files = {path: "\n".join(texts)}
    else:
        paths = [path, *(path.with_stem(f"{path.stem}-{table.name}") for table in tables[1:])]
        files = dict(zip(paths, texts, strict=True))
    for file, text in files.items():
        write_atomically(file, text.encode(errors="backslashreplace"))
    return list(files)
