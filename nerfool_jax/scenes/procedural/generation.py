"""Procedural scenes: `generated/7` is the scene with seed 7, rendered from 20 cameras."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.scenes.image_io import LazyImages
from nerfool_jax.scenes.procedural.ray_tracer import ProceduralScene
from nerfool_jax.scenes.scene import Scene

PREFIX = "generated/"
FULL_SIZE = np.array([576, 768])
RELATIVE_FOCAL = 1.05  # In image widths.
CAMERA_GRID = (4, 5)  # Rows and columns of cameras.
TEST_VIEWS = (7, 13)  # Interior to the grid, and not adjacent to each other.
LOOK_AT = np.array([0, -0.45, -3.4])
DEPTH_RANGE = (1.5, 7.0)
RAY_CHUNK_SIZE = 2**15
SUBPIXEL_OFFSETS = ((-3 / 8, -1 / 8), (1 / 8, -3 / 8), (3 / 8, 1 / 8), (-1 / 8, 3 / 8))


def parse_scene_indices(path: str | Path) -> range:
    """Returns the seeds in `generated/7` or `generated/100-199`.

    The range is empty if `path` has another form or exists on disk.
    """
    match = re.fullmatch(PREFIX + r"(\d{1,6})(?:-(\d{1,6}))?", Path(path).as_posix())
    if not match or Path(path).exists():
        return range(0)
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def generate_scene(seed: int, factor: float | None, size: Sequence[int] | None) -> Scene:
    """Returns a procedural scene with ground-truth depth. Images are rendered lazily.

    Args:
        seed: Determines the geometry and the poses, independently of the resolution.
        factor: Downscale factor relative to `FULL_SIZE`. None means 1.
        size: Exact (height, width) in pixels, or (width,). Overrides `factor`.
    """
    rng = np.random.default_rng(seed)
    geometry, poses = ProceduralScene(rng), _sample_poses(rng)
    if size and len(size) == 1:
        factor, size = FULL_SIZE.max() / size[0], None
    height, width = size or np.round(FULL_SIZE / (factor or 1)).astype(int).tolist()
    if max(height, width) > 4 * FULL_SIZE.max() or height > width:
        raise UserError(
            f"scene.size is {(height, width)}, but a generated scene must be in landscape "
            "orientation and at most 3,072 pixels wide."
        )

    def tile_over_views(*values: float) -> Any:
        return np.tile(np.array(values, np.float32), (len(poses), 1))

    cameras = Camera(
        focal=tile_over_views(RELATIVE_FOCAL * width, RELATIVE_FOCAL * width),
        principal_point=tile_over_views((width - 1) / 2, (height - 1) / 2),
        camera_to_world=poses,
        depth_range=tile_over_views(*DEPTH_RANGE),
        size=(height, width),
    )

    def render_image(view: int) -> np.ndarray:
        colors = [_trace_view(geometry, cameras[view], offset)[0] for offset in SUBPIXEL_OFFSETS]
        return np.round(255 * np.mean(colors, axis=0)).astype(np.uint8)

    return Scene(
        name=f"generated-{seed}",
        cameras=cameras,
        images_uint8=LazyImages(len(poses), render_image),
        bounds=tile_over_views(*DEPTH_RANGE),
        test_views=TEST_VIEWS,
        source_views=tuple(view for view in range(len(poses)) if view not in TEST_VIEWS),
        factor=FULL_SIZE[1] / width,
        format="generated",
        depths=LazyImages(len(poses), lambda view: _trace_view(geometry, cameras[view], (0, 0))[1]),
    )


def _sample_poses(rng: np.random.Generator) -> Any:
    """Returns (views, 4, 4) poses on a jittered grid, row-major, all aimed near `LOOK_AT`."""
    row, column = np.indices(CAMERA_GRID).reshape(2, -1)
    positions = np.stack([0.2 * (column - 2), 0.55 - 0.17 * row, 0 * row], axis=-1)
    positions += rng.normal(0, 0.025, positions.shape)
    forward = LOOK_AT + rng.normal(0, 0.04, positions.shape) - positions
    right = np.cross(forward, [0, 1, 0])
    axes = np.stack([right, np.cross(forward, right), forward], axis=-1)
    poses = np.tile(np.eye(4, dtype=np.float32), (len(positions), 1, 1))
    poses[:, :3, :3] = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    poses[:, :3, 3] = positions
    return poses


def _trace_view(
    geometry: ProceduralScene, camera: Any, offset: tuple[float, float]
) -> tuple[Any, Any]:
    """Returns color (H, W, 3) and depth (H, W), at an (x, y) `offset` from each pixel center."""
    pixels = np.indices(camera.size)[::-1].reshape(2, -1).T + offset
    x, y = ((pixels - camera.principal_point) / camera.focal).T.astype(np.float32)
    right, down, forward, position = camera.camera_to_world[:3].T[..., None]
    directions = x * right + y * down + forward
    chunks = np.array_split(directions, -(-len(x) // RAY_CHUNK_SIZE), axis=1)
    traced = zip(*(geometry.trace(position, chunk) for chunk in chunks), strict=True)
    color, depth = (np.concatenate(outputs, axis=-1) for outputs in traced)
    return color.T.reshape(*camera.size, 3), depth.reshape(camera.size)
