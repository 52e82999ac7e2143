"""Line charts for the HTML reports, and the matplotlib figure that every plot starts from."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

# After the Okabe-Ito palette, which is color-blind safe.
LINE_COLORS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999999")
AXIS_COLOR = "#7d7d7d"  # Legible on both the light and the dark page.
MARKER_POINT_LIMIT = 20  # Curves with fewer points get markers.
MIN_TICK_SPACING = 1 / 20  # Of the axis, so that the labels do not overlap.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "nerfool", "text.parse_math": False}


@contextlib.contextmanager
def open_figure(width: int, height: int, style: Mapping[str, Any] | None = None) -> Iterator[Any]:
    """Yields a `matplotlib.figure.Figure` of `width` x `height` pixels. Save it in the context.

    It uses neither pyplot nor the user's rcParams, and leaves both unchanged. `style` has
    additional rcParams.
    """
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", STYLE, dict(style or {})]):
        yield Figure(figsize=(width / 100, height / 100), dpi=100)


def get_line_color(index: int) -> str:
    """Returns the CSS color that `plot_curves` gives to the curve at `index`."""
    return LINE_COLORS[index % len(LINE_COLORS)]


def set_value_ticks(axes: Any, values: Iterable[float]) -> None:
    """Puts the x-axis ticks at `values` if they are far enough apart, or else at round numbers."""
    from matplotlib.ticker import MaxNLocator

    ticks = np.unique(list(values))
    if np.all(np.diff(ticks) >= MIN_TICK_SPACING * np.ptp(ticks)) and len(ticks) <= 8:
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 4, 5, 10], integer=True))


def plot_curves(
    curves: Sequence[Sequence[tuple[float, float]]], x_label: str, baselines: Sequence[float] = ()
) -> bytes:
    """Returns an SVG line chart of `curves`, each a sequence of (x, y) points, the first on top.

    `baselines` are dashed horizontal lines: one for all curves, or one for each in its color.
    The template writes the legend in HTML, where the user's labels are escaped and can wrap.
    """
    with open_figure(400, 280) as figure:
        axes = figure.add_axes((0.16, 0.17, 0.8, 0.76), frameon=False)
        for index, curve in reversed(list(enumerate(curves))):
            marker = "o" if len(curve) < MARKER_POINT_LIMIT else ""
            axes.plot(*np.transpose(curve), color=get_line_color(index), marker=marker, ms=4)
        for index, baseline in enumerate(baselines):
            color = get_line_color(index) if len(baselines) > 1 else AXIS_COLOR
            axes.axhline(baseline, color=color, linestyle="--", linewidth=1, zorder=1.9)
        axes.locator_params("y", nbins=6)
        axes.ticklabel_format(scilimits=(-3, 5), useOffset=False)
        set_value_ticks(axes, (x for curve in curves for x, _ in curve))
        axes.tick_params(colors=AXIS_COLOR, length=0, labelsize=9)
        axes.grid(color=AXIS_COLOR, alpha=0.3)
        axes.set_xlabel(x_label, color=AXIS_COLOR, size=9)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None})
    return buffer.getvalue()
