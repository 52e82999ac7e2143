"""The `compare` command and `load_results`: tables and plots from finished runs."""

import os
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nerfool_jax.config.overrides import FIELDS
from nerfool_jax.config.traversal import check_field_name
from nerfool_jax.errors import UserError
from nerfool_jax.storage.paths import parse_local_path
from nerfool_jax.studies.comparison import Comparison, compare_runs, sort_runs
from nerfool_jax.studies.directory import StudyDirectory
from nerfool_jax.studies.stored_runs import read_runs
from nerfool_jax.visualization.study_plot import check_x_field
from nerfool_jax.visualization.study_report import write_study
from nerfool_jax.visualization.table_export import TextTable

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class StudyResult:
    """The output directory, and the table of summary.md, which is None if no run is finished."""

    output_directory: Path
    summary: TextTable | None


def load_results(*directories: str | Path, fields: Sequence[str] = ()) -> pandas.DataFrame:
    """Returns the scores of finished runs, with the rows and columns of results.csv.

    There is a row per run and target view, and a column per field in which the runs differ. It
    warns of unfinished runs, which it omits, and of runs that are not comparable.

    Args:
        directories: Runs of `attack` or `render`, or any directories above them, such as a sweep's.
        fields: Config fields to include even if all runs have the same value.
    """
    import pandas

    fields = [fields] if isinstance(fields, str) else fields
    comparison = _load_comparison(directories, fields)
    for name in fields:
        if name not in comparison.runs[0].settings:
            check_field_name(name, FIELDS)
            raise UserError(f"fields: {name} does not affect a run's scores. Remove it.")
    for note in comparison.notes:
        warnings.warn(note, stacklevel=2)
    table = pandas.DataFrame(comparison.list_view_records())
    return table.astype({"run": str} | dict.fromkeys(comparison.score_names, float))


def run_comparison(
    directories: Sequence[str | Path],
    output_dir: Path | None = None,
    x_field: str = "",
    command_line: str = "",
) -> StudyResult:
    """Writes the tables, the plot and the report of the runs in or below `directories`.

    `output_dir` defaults to a directory under results/ that is named after `directories`.
    """
    comparison = _load_comparison(directories, ())
    check_x_field(x_field, comparison.fields)
    paths = sorted(os.fsencode(parse_local_path(d, "DIR").resolve()) for d in directories)
    default_path = Path(f"results/compare-{zlib.crc32(b'\0'.join(paths)):08x}")
    directory = StudyDirectory(output_dir or default_path)
    with directory.open_exclusively("compare"):
        summary = write_study(directory, comparison, "Comparison", x_field, command_line)
    return StudyResult(directory.path, summary)


def _load_comparison(directories: Sequence[str | Path], fields: Sequence[str]) -> Comparison:
    runs, notes = read_runs(directories)
    return compare_runs(sort_runs(runs), fields, notes)
