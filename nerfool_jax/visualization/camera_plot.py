"""Orthographic plots of a scene's camera frustums."""

import io

import numpy as np
from jaxtyping import Float

from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.visualization.plots import open_figure

PANEL_SIZE = 480  # In pixels.
SOURCE_COLOR, TEST_COLOR, UNUSED_COLOR = "#4a78b5", "#d44a4c", "#c8c8c8"
MAX_LABEL_COUNT = 40
# One polyline along all edges of a frustum. Vertex 0 is the apex, and 1 to 4 are the corners.
FRUSTUM_PATH = (0, 1, 2, 0, 3, 4, 0, 2, 3, 4, 1)


def plot_cameras(scene: Scene) -> bytes:
    """Returns a PNG of the frustums from behind, above and the right, at one scale.

    Source views are blue, unused views gray, and test views red and labeled with their indices.
    """
    vertices = _compute_frustum_vertices(scene.cameras)
    right, down, forward = np.moveaxis(vertices / np.abs(vertices).max(), -1, 0)
    panels = {
        "From behind": (right, -down),
        "From above": (right, forward),
        "From the right": (forward, -down),
    }
    unused_views = set(range(len(scene))) - {*scene.source_views, *scene.test_views}
    layers = {  # In drawing order.
        UNUSED_COLOR: sorted(unused_views),
        SOURCE_COLOR: list(scene.source_views),
        TEST_COLOR: list(scene.test_views),
    }
    with open_figure(len(panels) * PANEL_SIZE, PANEL_SIZE) as figure:
        grid = {"left": 0.01, "right": 0.99, "bottom": 0.02, "top": 0.92}
        all_axes = figure.subplots(1, len(panels), gridspec_kw=grid)
        for axes, (title, (x, y)) in zip(all_axes, panels.items(), strict=True):
            axes.set(title=title, xlim=(-1.08, 1.08), ylim=(-1.08, 1.08), aspect="equal")
            axes.set_axis_off()
            for color, views in layers.items():
                path = np.ix_(views, FRUSTUM_PATH)
                axes.plot(x[path].T, y[path].T, color=color, linewidth=1)
            for view in scene.test_views[:MAX_LABEL_COUNT]:
                axes.text(x[view, 0], y[view, 0], str(view), ha="right", va="bottom")
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _compute_frustum_vertices(cameras: Camera) -> Float[np.ndarray, "views 5 3"]:
    """Returns each apex and its four corners as (right, down, forward) from the mean position."""
    poses = np.asarray(cameras.camera_to_world, float)
    positions = poses[:, :3, 3] - poses[:, :3, 3].mean(axis=0)
    radius = np.linalg.norm(positions, axis=1).max() or 1
    frustum_depth = 0.18 * radius / max(1, len(poses) / 50) ** 0.25
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * cameras.size[::-1]
    camera_vertices = np.zeros((len(poses), 5, 3))
    camera_vertices[:, 1:, :2] = corners - cameras.principal_point[:, None]
    camera_vertices[:, 1:, :2] /= np.asarray(cameras.focal)[:, None]
    camera_vertices[:, 1:, 2] = 1
    world_vertices = positions[:, None] + frustum_depth * camera_vertices @ poses[:, :3, :3].mT
    return world_vertices @ _estimate_upright_basis(poses)


def _estimate_upright_basis(poses: Float[np.ndarray, "views 4 4"]) -> Float[np.ndarray, "3 3"]:
    """Returns the scene's right, down and forward axes as columns, assuming no camera roll."""
    right_axes, down_axes = poses[:, :3, 0], poses[:, :3, 1]
    mean_down = down_axes.mean(axis=0)
    # Down is orthogonal to every right axis. The second term breaks the tie of parallel cameras.
    scatter = right_axes.T @ right_axes / len(poses) - 0.02 * np.outer(mean_down, mean_down)
    down, _, right = np.linalg.eigh(scatter)[1].T
    down = np.copysign(1, down @ mean_down) * down
    right = np.copysign(1, right @ right_axes.sum(axis=0)) * right
    return np.stack([right, down, np.cross(right, down)], axis=-1)
