"""What ``train`` prints while several runs go on. It reads their folders, so the runs need not report."""

import signal
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from sb3_ext.cli.tables import brief
from sb3_ext.zoo.run_folder import RunFolder
from sb3_ext.zoo.run_summary import RunSummary, summarize

_SECONDS_BETWEEN_BARS = 1.0
_SECONDS_BETWEEN_LINES = 60.0
_SPEED_WINDOW_SECONDS = 300.0
_BAR_WIDTH = 10
_WIDTH_BESIDE_NAME = 58
"""Columns for the bar, the numbers, and the ``^C`` that a terminal echoes, which would leave a stale line if it wrapped."""


def _name(folder: RunFolder) -> str:
    """The run's name. A narrow terminal cuts off the end, so the label, which most runs share, comes last."""
    settings = folder.settings
    name = f"{settings.algo}, seed {settings.seed}, {settings.env}"
    return name if settings.label is None else f"{name} ({settings.label})"


def _status(summary: RunSummary) -> str:
    steps = f"{summary.timesteps:,} steps"
    return steps if summary.score is None else f"{steps}, score {brief(summary.score)}"


def _fraction_done(summary: RunSummary) -> float:
    return min(summary.timesteps / summary.total_timesteps, 1) if summary.total_timesteps else 0


class RunsProgress:
    """Prints a line when a run starts or ends. In between, a terminal gets progress bars, and a file a line a minute."""

    def __init__(self, folders: list[RunFolder], n_jobs: int, verbose: int, wants_bars: bool) -> None:
        self._n_runs = len(folders)
        self._n_ended = 0
        self._is_stopping = False
        self._verbose = verbose
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._has_bars = self._console.is_terminal and (verbose >= 1 or wants_bars)
        name_column = Column(no_wrap=True, max_width=max(self._console.width - _WIDTH_BESIDE_NAME, _BAR_WIDTH))
        self._bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=name_column),
            BarColumn(_BAR_WIDTH),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            auto_refresh=False,
            speed_estimate_period=_SPEED_WINDOW_SECONDS,
            transient=True,
            disable=not self._has_bars,
        )
        self._all = self._bars.add_task("All runs", total=self._n_runs, status="")
        self._under_way: dict[RunFolder, TaskID] = {}
        self._refreshed_at = time.monotonic()
        self._console.print(f"Training {self._n_runs} {'run' if self._n_runs == 1 else 'runs'}, {n_jobs} at a time")
        self._bars.start()

    def show_start(self, folder: RunFolder) -> None:
        """Announce that a job has started the run."""
        if self._verbose >= 1:
            self._console.print(f"Training {_name(folder)}, into {folder.path}")
        self._under_way[folder] = self._bars.add_task(_name(folder), total=1, completed=0, status="")

    def show_end(self, folder: RunFolder, reason: str | None) -> None:
        """Announce the end of a run. ``reason`` says why it did not finish, or is ``None`` if it did."""
        self._n_ended += 1
        self._bars.remove_task(self._under_way.pop(folder))
        if reason is not None or self._verbose >= 1:
            outcome = reason or f"finished: {_status(summarize(folder))}"
            self._console.print(f"[{self._n_ended}/{self._n_runs}] {folder.path} {outcome}")

    def show_stop(self, number: signal.Signals) -> None:
        """Acknowledge a signal once, since saving may take long and the jobs print only to their own files."""
        if not self._is_stopping:
            print(f"{number.name}: saving and stopping the runs under way. Ctrl-C stops at once.", file=sys.stderr)
        self._is_stopping = True

    def refresh(self) -> None:
        """Show the runs' progress, if an update is due."""
        pause = _SECONDS_BETWEEN_BARS if self._has_bars else _SECONDS_BETWEEN_LINES
        if time.monotonic() - self._refreshed_at < pause:
            return
        self._refreshed_at = time.monotonic()
        summaries = {folder: summarize(folder) for folder in self._under_way}
        for folder, summary in summaries.items():
            self._bars.update(self._under_way[folder], completed=_fraction_done(summary), status=_status(summary))
            if self._verbose >= 1 and not self._has_bars:
                self._console.print(f"{_name(folder)}: {_fraction_done(summary):.0%}, {_status(summary)}")
        completed = self._n_ended + sum(map(_fraction_done, summaries.values()))
        self._bars.update(self._all, completed=completed, status=f"{self._n_ended} of {self._n_runs} have ended")
        self._bars.refresh()

    def close(self) -> None:
        """Remove the progress bars."""
        if self._has_bars:
            self._bars.stop()
