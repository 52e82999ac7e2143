"""Plots a comparison for a paper: a page per metric, a panel per scene, a curve per setting."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nerfool_jax.errors import UserError
from nerfool_jax.studies.comparison import Comparison, Group
from nerfool_jax.visualization.plots import get_line_color, open_figure, set_value_ticks
from nerfool_jax.visualization.study_labels import Labels, make_labels

PANEL_FIELD = "scene.path"
# In hundredths of an inch: one column and the full width of a two-column paper.
COLUMN_WIDTH, PAGE_WIDTH, PANEL_HEIGHT, LEGEND_ROW_HEIGHT = 325, 675, 200, 17
LEGEND_CHARACTER_WIDTH, LEGEND_HANDLE_WIDTH = 6.5, 50
MAX_PANEL_COLUMNS = 4
LOG_SCALE_RATIO = 100
MARKERS = "os^Dv<>Ph"
CLEAN_COLOR = "#444444"
CLEAN_STYLE: dict[str, Any] = {"linestyle": "--", "markerfacecolor": "white"}
AXIS_LABELS = {"psnr": "PSNR (dB)", "attack.epsilon": "Perturbation budget ε (1/255)"}
LEGEND_PREFIXES = {"model.weights": "", "scene.path": "", "attack.epsilon": "ε = "}
# A value that means "off" or "automatic" has no position on a numeric axis.
SENTINELS = {"defense.jpeg": 0, "attack.rays": 0, "attack.views": 0, "attack.poses": 0} | {
    f"model.{name}": -1 for name in ("samples", "trained_samples", "pad", "background")
}
# Publishers reject the default Type 3 fonts.
PAPER_STYLE = {
    "pdf.fonttype": 42, "font.size": 8, "axes.titlesize": 8, "lines.linewidth": 1.2,
    "lines.markersize": 3.5, "axes.spines.top": False, "axes.spines.right": False,
    "axes.grid": True, "grid.alpha": 0.3, "legend.frameon": False,
}  # fmt: skip


@dataclass(frozen=True)
class Layout:
    """What each field of a comparison becomes in the figure."""

    x_field: str
    positions: dict[Any, float]  # By value of `x_field`. None has no position on a numeric axis.
    is_numeric: bool
    panels: dict[tuple, list[Group]]
    series: dict[tuple, list[Group]]
    series_fields: list[str]
    labels: Labels


def check_x_field(x_field: str, fields: Sequence[str]) -> None:
    """Raises a `UserError` unless `x_field` is empty or one of `fields`."""
    if x_field and x_field not in fields:
        choices = f"Choose from {', '.join(fields):.200}" if fields else "Omit the flag"
        raise UserError(f"--x-field: {x_field} is not a column of the summary. {choices}.")


def plot_comparison(comparison: Comparison, x_field: str = "") -> tuple[bytes, dict[str, bytes]]:
    """Returns a PDF with one page per metric, and each page as an SVG by its metric."""
    from matplotlib.backends.backend_pdf import PdfPages

    layout, pdf, pages = make_layout(comparison, x_field), io.BytesIO(), {}
    metrics = dict.fromkeys(name.partition("_")[2] for name in comparison.score_names)
    with (
        open_figure(COLUMN_WIDTH, PANEL_HEIGHT, PAPER_STYLE) as figure,
        PdfPages(pdf, metadata={"CreationDate": None}) as document,
    ):
        for metric in metrics:
            figure.clear()
            draw_figure(figure, layout, metric)
            document.savefig(figure)
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
            pages[metric] = svg.getvalue()
    return pdf.getvalue(), pages


def make_layout(comparison: Comparison, x_field: str = "") -> Layout:
    """Assigns the fields to the x-axis, the panels and the curves."""
    groups, labels = comparison.groups, make_labels(comparison)

    def rank_field(name: str) -> tuple[bool, ...]:
        is_varied = len(labels[name]) > 1
        return is_varied, _are_numbers(labels[name]), name == "attack.epsilon", name != PANEL_FIELD

    x_field = x_field or max(comparison.fields, key=rank_field, default="")
    values = list(labels.get(x_field, [None]))
    if _are_numbers(values):
        values.sort(key=lambda value: math.inf if value is None else value)
    is_numeric = _are_numbers(values) and SENTINELS.get(x_field, math.nan) not in values
    positions = {value: float(index) for index, value in enumerate(values)}
    if is_numeric:
        positions = {value: float(value) for value in values if value is not None}
    panel_fields = [PANEL_FIELD] * (x_field != PANEL_FIELD)
    series_fields: list[str] = []
    # A field that splits no curve would only lengthen the legend. Those of all runs come first.
    for name in sorted(comparison.fields, key=lambda name: None in labels[name]):
        fields = [*panel_fields, *series_fields]
        if name != x_field and len(_split(groups, [*fields, name])) > len(_split(groups, fields)):
            series_fields.append(name)
    panels, series = _split(groups, panel_fields), _split(groups, series_fields)
    return Layout(x_field, positions, is_numeric, panels, series, series_fields, labels)


def draw_figure(figure: Any, layout: Layout, metric: str) -> None:
    """Draws the panels and the legend of `metric`, and sizes the matplotlib `figure` for them."""
    row_count = math.ceil(len(layout.panels) / MAX_PANEL_COLUMNS)
    column_count = math.ceil(len(layout.panels) / row_count)
    figure.set_layout_engine("constrained")
    legend: dict[str, Any] = {}
    for index, (key, groups) in enumerate(layout.panels.items()):
        shared_axes = figure.axes[0] if index else None
        axes = figure.add_subplot(row_count, column_count, index + 1, sharey=shared_axes)
        legend |= _draw_panel(axes, layout, groups, metric)
        _format_x_axis(axes, layout)
        if len(layout.panels) > 1:
            axes.set_title(layout.labels[PANEL_FIELD][key[0]])
        if index % column_count == 0:
            axes.set_ylabel(AXIS_LABELS.get(metric, metric.upper()))
    width = COLUMN_WIDTH if column_count == 1 else PAGE_WIDTH
    entry_width = LEGEND_HANDLE_WIDTH + LEGEND_CHARACTER_WIDTH * max(map(len, legend), default=0)
    legend_columns = max(1, int(width // entry_width))
    height = row_count * PANEL_HEIGHT + LEGEND_ROW_HEIGHT * math.ceil(len(legend) / legend_columns)
    figure.set_size_inches(max(width, entry_width) / 100, height / 100)
    if legend:
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=legend_columns)


def _draw_panel(axes: Any, layout: Layout, groups: list[Group], metric: str) -> dict[str, Any]:
    """Returns the legend's handles by label."""
    from matplotlib.lines import Line2D

    legend, clean_name = {}, f"clean_{metric}"
    clean_scores = [group.scores[clean_name].mean for group in groups if clean_name in group.scores]
    if not clean_scores:
        return {}
    # Runs on different devices agree only to rounding.
    if has_one_baseline := math.isclose(min(clean_scores), max(clean_scores), rel_tol=1e-4):
        legend["Clean"] = axes.axhline(clean_scores[0], color=CLEAN_COLOR, linestyle="--")
    else:
        legend["Clean"] = Line2D([], [], color=CLEAN_COLOR, marker="o", **CLEAN_STYLE)
    panel_series = _split(groups, layout.series_fields)
    for index, key in enumerate(layout.series):
        members, handle = panel_series.get(key, []), None
        style = {"color": get_line_color(index), "marker": MARKERS[index % len(MARKERS)]}
        if not has_one_baseline:
            handle = _draw_series(axes, layout, members, clean_name, style | CLEAN_STYLE)
        if handle := _draw_series(axes, layout, members, f"attacked_{metric}", style) or handle:
            parts = (
                LEGEND_PREFIXES.get(name, f"{name.removeprefix('attack.')} = ")
                + layout.labels[name][value]
                for name, value in zip(layout.series_fields, key, strict=True)
            )
            if label := ", ".join(parts) or "Attacked" * (
                f"attacked_{metric}" in members[0].scores
            ):
                legend[label] = handle
    return legend


def _draw_series(
    axes: Any, layout: Layout, groups: list[Group], score_name: str, style: dict[str, Any]
) -> Any:
    """Draws the means with error bars of one standard deviation, and returns a legend handle."""
    handle, points = None, []
    for group in groups:
        if score := group.scores.get(score_name):
            position = layout.positions.get(group.values.get(layout.x_field))
            if position is None:  # The field has no effect on these runs.
                handle = axes.axhline(score.mean, **style | {"marker": ""})
            else:
                points.append((position, score.mean, score.std or math.nan))
    if points:
        style = style if layout.is_numeric else style | {"linestyle": ""}
        handle = axes.errorbar(*zip(*sorted(points), strict=True), capsize=2, **style).lines[0]
    return handle


def _format_x_axis(axes: Any, layout: Layout) -> None:
    positions = list(layout.positions.values())
    axes.set_xlabel(AXIS_LABELS.get(layout.x_field, layout.x_field))
    if not layout.is_numeric:
        texts = [layout.labels.get(layout.x_field, {None: ""})[v] for v in layout.positions]
        is_crowded = len(texts) * max(map(len, texts)) > 30
        rotation = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        axes.set_xticks(positions, texts, **rotation)
        axes.set_xlim(-0.5, len(positions) - 0.5)
    elif 0 < LOG_SCALE_RATIO * min(positions) <= max(positions):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")  # The default uses math text, which is disabled.
        axes.tick_params("x", which="minor", labelbottom=False)
    else:
        set_value_ticks(axes, positions)


def _are_numbers(values: Iterable[Any]) -> bool:
    types = {type(value) for value in values if value is not None}
    return bool(types) and types <= {int, float}


def _split(groups: Iterable[Group], fields: Sequence[str]) -> dict[tuple, list[Group]]:
    parts: dict[tuple, list[Group]] = {}
    for group in groups:
        parts.setdefault(tuple(map(group.values.get, fields)), []).append(group)
    return parts
