"""The reports' charts and the camera plot."""

import base64
import re
import subprocess
import sys
from xml.etree import ElementTree

import chex
import imageio.v3 as iio
import matplotlib
import numpy as np
import pytest

from nerfool_jax.visualization.camera_plot import SOURCE_COLOR, TEST_COLOR, plot_cameras
from nerfool_jax.visualization.plots import get_line_color, plot_curves
from nerfool_jax.visualization.report import make_template_environment

CURVE = [(0, 30), (4, 20), (16, 10)]


def get_line_vertices(svg, color):
    """Returns the (x, y) SVG coordinates of the line with stroke `color`. y points down."""
    (path,) = (
        path
        for path in ElementTree.fromstring(svg).findall(".//{*}path[@clip-path]")
        if color in path.get("style")
    )
    return np.array(re.findall(r"[\d.]+", path.get("d")), float).reshape(-1, 2)


def test_chart_legend_shows_labels_verbatim_in_their_curves_colors():
    curves = {"_private": CURVE, r"$\broken{$": [(0, 5), (16, 4)], "<b>&": [(0, 1)]}
    macros = make_template_environment().get_template("macros.html").module
    html = macros.chart(curves, "Epsilon", "PSNR")
    legend = re.findall(r'background: (#\w+)"></i>(.*?)</span>', html)
    assert [label for _, label in legend] == ["_private", r"$\broken{$", "&lt;b&gt;&amp;"]
    svg = base64.b64decode(re.search(r'data:image/svg\+xml;base64,([^"]+)', html)[1])
    assert [len(get_line_vertices(svg, color)) for color, _ in legend] == [3, 2, 1]


def test_plot_curves_maps_points_linearly():
    x, y = get_line_vertices(plot_curves([CURVE], "Epsilon"), get_line_color(0)).T
    np.testing.assert_allclose((x - x[0]) / np.ptp(x), [0, 0.25, 1], atol=1e-4)
    np.testing.assert_allclose((y - y[0]) / np.ptp(y), [0, 0.5, 1], atol=1e-4)


def test_plot_curves_draws_baseline_and_ticks_at_values():
    svg = plot_curves([[(0, 30), (8, 10)], [(8, 9)]], "Epsilon", baselines=[30])
    root = ElementTree.fromstring(svg)
    (baseline,) = (p for p in root.iterfind(".//{*}path") if "dasharray" in p.get("style", ""))
    assert float(baseline.get("d").split()[2]) == get_line_vertices(svg, get_line_color(0))[0, 1]
    ticks = (g for g in root.iterfind(".//{*}g") if g.get("id", "").startswith("xtick"))
    assert [tick.find(".//{*}text").text for tick in ticks] == ["0", "8"]


def test_plot_curves_ignores_and_restores_rcparams():
    expected = plot_curves([CURVE], r"$\broken{$")
    assert rb">$\broken{$<" in expected
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        assert plot_curves([CURVE], r"$\broken{$") == expected
        assert matplotlib.rcParams["text.usetex"]


@pytest.mark.slow
def test_visualization_imports_matplotlib_lazily_and_selects_no_backend():
    script = """
import sys
from nerfool_jax.visualization import camera_plot, plots, report, video
assert "matplotlib" not in sys.modules
plots.plot_curves([[(0, 1), (1, 2)]], "Step")
assert "matplotlib.pyplot" not in sys.modules
assert sys.modules["matplotlib"].get_backend(auto_select=False) is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_plot_cameras_draws_source_and_test_views_in_each_panel(planar_scene):
    image = iio.imread(plot_cameras(planar_scene), mode="RGB")
    chex.assert_shape(image, (480, 1440, 3))
    for panel in np.split(image, 3, axis=1):
        for color in (SOURCE_COLOR, TEST_COLOR):
            assert (panel == list(bytes.fromhex(color[1:]))).all(axis=-1).any()
