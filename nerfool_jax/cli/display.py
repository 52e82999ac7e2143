"""Terminal output: progress on standard error, and result tables on standard output."""

import sys
import time
from typing import Any, Self

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from nerfool_jax.runtime.listener import Listener
from nerfool_jax.visualization.audit_table import make_audit_table
from nerfool_jax.visualization.table_export import TextTable, format_score

LOG_INTERVAL_SECONDS = 30
LOG_WIDTH = 1000  # A table in a log file keeps each row on one line.


class ProgressBars(Listener):
    """Shows a bar for the job and one for its current subtask, or log lines without a terminal."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )
        self._overall_id = self._bars.add_task("", total=None)
        self._task_id = self._bars.add_task("", total=None, visible=False)
        self._task_name, self._last_log_time = "", -float("inf")

    def overall(self, text: str, done: int, total: int) -> None:
        if self._last_log_time < 0:
            self._bars.start()  # Started late, because downloads draw their own progress bar.
            # Excludes resumed work from the speed estimate.
            self._bars.reset(self._overall_id, completed=done)
        self._bars.update(self._overall_id, description=text, completed=done, total=total)
        is_log_due = time.monotonic() > self._last_log_time + LOG_INTERVAL_SECONDS
        if self._task_name or done == total or is_log_due:
            self._bars.update(self._task_id, visible=False)
            self._task_name = ""
            self._write_log_line(text)

    def task(self, name: str, done: int, total: int) -> None:
        if name != self._task_name:
            self._task_name = name
            self._bars.reset(
                self._task_id, description=name, total=total, completed=done, visible=True
            )
            self._write_log_line(name)
        self._bars.update(self._task_id, completed=done)

    def note(self, text: str) -> None:
        self._console.print(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def _write_log_line(self, text: str) -> None:
        self._last_log_time = time.monotonic()
        if self._bars.disable:
            self._console.print(text)


def print_metrics(metrics: dict[str, Any]) -> None:
    """Prints the per-view and mean scores, timings and warnings of a run's `metrics`."""
    mean, seconds = metrics["mean"], metrics["seconds"]
    columns = [(name, kind) for name in mean["clean"] for kind in mean]
    table = Table("View", "Sources", box=box.SIMPLE_HEAD)
    for name, kind in columns:
        table.add_column(f"{name.upper()}\n{kind}", justify="right")
    mean_row = {"index": "mean", "sources": [], "psnr_margin": metrics.get("psnr_margin", {})}
    for view in [*metrics["views"], mean_row | mean]:
        scores = (_format_score(view, kind, name) for name, kind in columns)
        label = f"{view['index']}{' (trained on)' * ('seen_in_training' in view)}"
        table.add_row(label, " ".join(map(str, view["sources"])), *scores)
    Console().print(table)
    print("Seconds:", ", ".join(f"{name} {value:.1f}" for name, value in seconds.items() if value))
    _print_warnings(metrics)


def _format_score(view: dict[str, Any], kind: str, name: str) -> str:
    margin = name == "psnr" and view.get("psnr_margin", {}).get(kind)
    return format_score(name, view[kind][name]) + (f" +-{margin:.2f}" if margin else "")


def print_table(text_table: TextTable) -> None:
    """Prints the header, the rows and the notes. Narrow columns wrap, and are never cut off."""
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for index, name in enumerate(text_table.header):
        is_label = index < text_table.label_count
        table.add_column(Text(name), overflow="fold", justify="left" if is_label else "right")
    for row in text_table.rows:
        table.add_row(*(Text(cell.replace(" ± ", "+-")) for cell in row))
    Console(width=None if sys.stdout.isatty() else LOG_WIDTH).print(table)
    for note in text_table.notes:
        print("Note:", note)


def print_audit(findings: dict[str, Any]) -> None:
    """Prints each model's worst-case PSNR per epsilon, and its failed robustness checks."""
    print_table(make_audit_table(findings))
    for model in findings["models"]:
        failures = [f"{c['name']}: {c['finding']}" for c in model["checks"] if not c["passed"]]
        print(
            f"{model['weights']}: {'FLAGGED' if failures else 'all checks pass'}",
            *failures,
            sep="\n  ",
        )
    _print_warnings(findings)


def _print_warnings(results: dict[str, Any]) -> None:
    for warning in results.get("warnings", ()):
        print("Warning:", warning)


def print_scene_summary(rows: list[tuple[str, str]]) -> None:
    """Prints (label, text) pairs as a two-column table."""
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, text in rows:
        table.add_row(label, Text(text))
    Console().print(table)
