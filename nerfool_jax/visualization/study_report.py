"""Writes the tables, the plot and the report of `sweep` and `compare`."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nerfool_jax.runs.directory import RunDirectory
from nerfool_jax.storage.atomic_write import write_bytes_atomically
from nerfool_jax.studies.comparison import Comparison, Group, Statistic
from nerfool_jax.visualization.report import encode_svg_uri, make_template_environment
from nerfool_jax.visualization.study_labels import make_labels
from nerfool_jax.visualization.study_plot import plot_comparison
from nerfool_jax.visualization.table_export import TextTable, format_csv, format_score

CSV_FORMAT_VERSION = 1
SUMMARY_TITLE = "Mean ± standard deviation over seeds, of each run's mean over its target views"


def write_study(
    directory: RunDirectory, comparison: Comparison, title: str, x_field: str, command_line: str
) -> TextTable:
    """Writes all of a study's files, and returns the summary table."""

    def get_relative_path(run: Path) -> str:
        return Path(os.path.relpath(run.resolve(), directory.path.resolve())).as_posix()

    version = {"format_version": CSV_FORMAT_VERSION}
    view_records = [
        record | {"run": get_relative_path(record["run"])} | version
        for record in comparison.list_view_records()
    ]
    group_records = [_make_record(g, comparison.score_names) | version for g in comparison.groups]
    summary = make_summary_table(comparison)
    pdf, pages = plot_comparison(comparison, x_field)
    page = make_template_environment().get_template("study.html").render(
        title=title,
        warnings=comparison.notes,
        reproducible=bool(command_line),
        command=command_line,
        settings=comparison.get_common_settings().items(),
        summary=summary,
        charts={metric: encode_svg_uri(svg) for metric, svg in pages.items()},
        links=[
            {
                run.settings["seed"]: quote(os.fsencode(get_relative_path(run.directory)))
                for run in group.runs
            }
            for group in comparison.groups
        ],
    )  # fmt: skip
    directory.write_text("results.csv", format_csv(view_records))
    directory.write_text("summary.csv", format_csv(group_records))
    directory.write_text("summary.md", summary.to_markdown())
    directory.write_text("summary.tex", summary.to_latex())
    write_bytes_atomically(directory.path / "plot.pdf", pdf)
    directory.write_text("report.html", page)
    return summary


def make_summary_table(comparison: Comparison) -> TextTable:
    """Returns one row per group. Clean scores show a deviation only if a seed changes them."""
    labels, groups = make_labels(comparison), comparison.groups
    columns = {name: [labels[name][g.values[name]] for g in groups] for name in comparison.fields}
    columns["Seeds"] = [str(len(group.runs)) for group in groups]
    for name in comparison.score_names:
        kind, _, metric = name.partition("_")
        scores = [group.scores.get(name) for group in groups]
        largest_std = max((score.std or 0 for score in scores if score), default=0)
        has_spread = kind != "clean" or float(format_score(metric, largest_std)) > 0
        columns[f"{metric.upper()} {kind}"] = [
            _format_statistic(metric, score, has_spread) if score else "" for score in scores
        ]
    rows = list(zip(*columns.values(), strict=True))
    return TextTable(SUMMARY_TITLE, list(columns), rows, comparison.notes, len(comparison.fields))


def _format_statistic(metric: str, score: Statistic, has_spread: bool) -> str:
    values = (score.mean, score.std if has_spread else None)
    return " ± ".join(format_score(metric, value) for value in values if value is not None)


def _make_record(group: Group, score_names: list[str]) -> dict[str, Any]:
    record = group.values | {"seed_count": len(group.runs), "view_count": len(group.runs[0].scores)}
    for name in score_names:
        score = group.scores.get(name)
        record |= {f"{name}_mean": score and score.mean, f"{name}_std": score and score.std}
    return record
