"""Tables of results, and printing them. A cell's text is never interpreted as Rich markup."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

_WIDTH_IN_A_FILE = 200


class Share(float):
    """A fraction from 0 to 1, which is shown as a percentage."""


class Interval(NamedTuple):
    """The two ends of a confidence interval."""

    low: float
    high: float


Cell = str | int | float | Interval | list[float] | None


@dataclass(frozen=True)
class Table:
    """Rows of results.

    :param name: One word, which is appended to the file name when the table gets a file of its own.
    """

    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]

    @classmethod
    def of_records(cls, name: str, title: str, records: Sequence[dict[str, Cell]]) -> "Table":
        """A table with a row for each record, and a column for each key that is not ``None`` in all of them."""
        keys = dict.fromkeys(key for record in records for key in record)
        header = [key for key in keys if any(record.get(key) is not None for record in records)]
        return cls(name, title, header, [[record.get(key) for key in header] for record in records])

    def holds(self, kind: type, column: int) -> bool:
        """Whether any cell of the column is of this kind."""
        return any(isinstance(row[column], kind) for row in self.rows)

    def print(self) -> None:
        """Print the table, with columns of text aligned left."""
        text_columns = [index for index in range(len(self.header)) if self.holds(str, index)]
        print_table(self.title, self.header, [list(map(shown, row)) for row in self.rows], text_columns)


def brief(value: object) -> str:
    """A value as short text: a float has about four significant digits, and ``None`` is empty."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else str(value)


def shown(cell: Cell) -> str:
    """A cell of a ``Table`` as text."""
    if isinstance(cell, Interval):
        return " to ".join(map(shown, cell))
    if isinstance(cell, list):
        return "; ".join(map(shown, cell))
    if isinstance(cell, Share):
        return f"{100 * cell:.3g}%"
    return f"{cell:,}" if isinstance(cell, int) else brief(cell)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]], left_aligned: Sequence[int] = (0,)) -> None:
    """Print a table. The columns whose indices are in ``left_aligned`` are aligned left, and the others right."""
    table = rich.table.Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="left" if index in left_aligned else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(brief(cell)) for cell in row))
    (Console() if Console().is_terminal else Console(width=_WIDTH_IN_A_FILE)).print(table)
