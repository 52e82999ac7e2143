"""Loads the paper's tables from configs/paper_tables.toml, which documents the fields."""

import tomllib
from dataclasses import dataclass
from typing import Any

from nerfool_jax.config.presets import CONFIG_DIRECTORY

TABLES_FILE = CONFIG_DIRECTORY / "paper_tables.toml"


@dataclass(frozen=True)
class Cell:
    """The paper's value, and the merged settings of the cell's table, row and column."""

    paper: float
    model: str
    dataset: str
    scenes: list[str]  # `paper` is the mean over these scenes.
    metric: str = "psnr"
    kind: str = "attacked"
    epsilon: float = 8  # In units of 1/255.
    sources: int = 0  # The source view count; 0 keeps the config's.
    scope: str = "view"
    training: str = ""  # "pretrain" or "finetune"; empty for the released weights.
    adversarial: bool = False


@dataclass(frozen=True)
class Table:
    """One of the paper's tables. `rows` maps each row label to one cell per column."""

    number: int
    title: str
    note: str
    columns: list[str]
    rows: dict[str, list[Cell]]

    def list_cells(self) -> list[Cell]:
        """Returns all cells in row-major order."""
        return [cell for row in self.rows.values() for cell in row]


def load_paper_tables() -> dict[int, Table]:
    """Returns the tables by their number in the paper."""
    data = tomllib.loads(TABLES_FILE.read_text(encoding="utf-8"))

    def make_cell(settings: dict[str, Any], paper_value: float) -> Cell:
        settings = {"dataset": "llff"} | settings | {"paper": paper_value}
        del settings["label"]
        return Cell(**{"scenes": data["scenes"][settings["dataset"]]} | settings)

    def make_table(
        number: int, title: str, columns: str, rows: list, note: str = "", **table_settings: Any
    ) -> Table:
        headers = data["columns"][columns]
        cells = {
            row["label"]: [
                make_cell(table_settings | row | header, paper_value)
                for header, paper_value in zip(headers, row["paper"], strict=True)
            ]
            for row in rows
        }
        return Table(number, title, note, [header["label"] for header in headers], cells)

    return {entry["number"]: make_table(**entry) for entry in data["tables"]}
