"""Reading the CSV files that SB3 writes: a Monitor's, and the logger's ``progress.csv``."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from sb3_ext.core.errors import InputError

_WORDS = {"": math.nan, "none": math.nan, "true": 1.0, "false": 0.0}
_MONITOR_HEADER = re.compile(r'"?# *\{')  # A spreadsheet saves it in quotes.
_ENV_ID = re.compile(r'env_id"+: *"+([^"]+)')


def monitor_files(folder: Path) -> list[Path]:
    """The files that SB3's ``load_results`` reads: one for each env, or one for all. macOS's ``._`` files are left out."""
    return sorted(file for file in folder.glob("*monitor.csv") if not file.name.startswith("._"))


def env_id_in(monitor_file: Path) -> str | None:
    """The id in the file's first line. SB3 writes ``None`` if the env has none, and for most ``VecMonitor``s."""
    with monitor_file.open(encoding="utf-8-sig", errors="replace") as file:
        found = _ENV_ID.search(file.readline())
    return None if found is None or found[1] == "None" else found[1]


class CsvLog:
    """A log's rows. A Monitor's first line, blank rows, and a last row that a kill has cut short are left out.

    :param required_column: A column that the header must have, so that a bad header is not reported as a bad first row.
    """

    def __init__(self, path: Path, required_column: str | None = None) -> None:
        self.path = path
        self._required_column = required_column
        self.columns: list[str] = []
        self._rows: list[list[str]] = []
        self._line_numbers: list[int] = []
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
        reader = csv.reader("" if _MONITOR_HEADER.match(line) else line for line in lines)
        try:
            for row in reader:
                self._add(row, reader.line_num, is_unterminated=reader.line_num == len(lines))
        except csv.Error:
            raise self._damage(reader.line_num, "is no row of a table") from None

    def _add(self, row: list[str], line_number: int, is_unterminated: bool) -> None:
        if not "".join(row).strip():
            return
        if not self.columns:
            self.columns = [] if is_unterminated else [name.strip() for name in row]
            if self._required_column is not None:
                self._check_has(self._required_column)
        elif is_unterminated and (len(row) < len(self.columns) or not row[-1]):
            return
        elif len(row) < len(self.columns) or any(row[len(self.columns) :]):
            raise self._damage(line_number, f"has {len(row)} cells where the header has {len(self.columns)}")
        else:
            self._rows.append(row)
            self._line_numbers.append(line_number)

    def _check_has(self, column: str) -> None:
        if self.columns and column not in self.columns:
            raise InputError(
                f"{self.path} has no column {column!r}: its header is {','.join(self.columns)!r:.80}. "
                "Keep the header that SB3 writes, with commas between the columns."
            )

    def _damage(self, line_number: int, cause: str) -> InputError:
        return InputError(f"{self.path} is damaged: line {line_number} {cause}. Correct or remove that row.")

    def numbers(self, column: str, is_required: bool = False) -> np.ndarray:
        """A column, with NaN where a row has no value.

        :param is_required: Refuse a row without a finite number.
        """
        self._check_has(column)
        values = np.empty(len(self._rows))
        index = self.columns.index(column) if self.columns else 0
        for position, row in enumerate(self._rows):
            value = _number_in(row[index])
            if value is None or (is_required and not math.isfinite(value)):
                raise self._damage(self._line_numbers[position], f"has {row[index]!r:.40} for {column}, which is no number")
            values[position] = value
        return values


def _number_in(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return _WORDS.get(cell.strip().lower())
