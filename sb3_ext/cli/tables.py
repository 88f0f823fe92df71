"""Printing a table whose cells stay text."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_WIDTH_IN_A_FILE = 200


def brief(value: Any) -> str:
    """A value as a cell shows it, with a number to four digits."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else str(value)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """The first column is aligned left, and the others right."""
    table = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(brief(cell)) for cell in row))
    (Console() if Console().is_terminal else Console(width=_WIDTH_IN_A_FILE)).print(table)
