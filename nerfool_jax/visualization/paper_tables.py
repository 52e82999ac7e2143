"""Formats one of the paper's tables, with the measured values beside the paper's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nerfool_jax.reproduction.tables import Cell, Table
from nerfool_jax.visualization.table_export import TextTable, format_csv, format_score

CSV_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Measurement:
    """The measured value of one cell."""

    value: float | None = None
    status: str = "not run"  # Why `value` is None, or the scene count of a partial mean.
    runs: tuple[str, ...] = ()  # Run directories, relative to the output directory.


def make_paper_table(
    table: Table, get_measurement: Callable[[Cell], Measurement], notes: Sequence[str]
) -> TextTable:
    """Returns `table` with the measurements, and `notes` after its own."""

    def format_cell(cell: Cell) -> str:
        result = get_measurement(cell)
        value = "" if result.value is None else format_score(cell.metric, result.value)
        return f"{', '.join(filter(None, (value, result.status)))} ({cell.paper:.2f})"

    legend = "Measured values, with the paper's in parentheses."
    return TextTable(
        table.title,
        ["", *table.columns],
        [[label, *map(format_cell, cells)] for label, cells in table.rows.items()],
        [note for note in (legend, table.note, *notes) if note],
        label=f"Table {table.number}",
    )


def format_paper_csv(table: Table, get_measurement: Callable[[Cell], Measurement]) -> str:
    """Returns one record per cell."""
    return format_csv([
        {
            "format_version": CSV_FORMAT_VERSION, "table": table.number, "row": label,
            "column": column, "ours": result.value, "paper": cell.paper, "status": result.status,
            "runs": " ".join(result.runs),
        }
        for label, cells in table.rows.items()
        for column, cell in zip(table.columns, cells, strict=True)
        for result in [get_measurement(cell)]
    ])  # fmt: skip
