"""The `Scene` record: posed images, their train/test split, and source view selection."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, UInt8

from nerfool_jax.config import SceneConfig
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera, Views
from nerfool_jax.geometry.poses import to_homogeneous
from nerfool_jax.quantization import to_uint8
from nerfool_jax.scenes.capture import TEST_VIEW_STRIDE, check_cameras, normalize_poses
from nerfool_jax.scenes.image_io import MAX_SIDE, MIN_SIDE
from nerfool_jax.scenes.stored_files import StoredFiles


@dataclass(frozen=True)
class Scene:
    """Posed images at one resolution. Views are indexed in sorted file order.

    Attributes:
        name: Scene name, for messages and results.
        cameras: Pinhole cameras, with a leading view axis.
        images_uint8: RGB images, usually decoded on first access.
        bounds: (near, far) depth interval that contains the visible geometry of each view.
        test_views: Indices of the held-out views.
        source_views: Indices of the views that may be used as source views.
        depths: Ground-truth depth maps in scene units, if available.
        anchors: Per-view vectors whose distance ranks source views. Defaults to the camera
            positions.
        unit: Scale factor from the camera file's length unit to scene units.
        factor: Downscale factor relative to the resolution recorded with the poses.
        format: Name of the format that was read.
        depth_source: How `bounds` was estimated, if the format stores none.
        files: Image file of each view. Empty if the scene was not read from disk.
        notes: Warnings for the user, such as skipped views or estimated bounds.
        stored: How the views derive from their files. None if the scene was not read from them.
    """

    name: str
    cameras: Camera
    images_uint8: Sequence[UInt8[np.ndarray, "height width 3"]]
    bounds: Float[np.ndarray, "views 2"]
    test_views: tuple[int, ...]
    source_views: tuple[int, ...]
    depths: Sequence[Float[np.ndarray, "height width"]] | None = None
    anchors: Float[np.ndarray, "views _n"] | None = None
    unit: float = 1.0
    factor: float = 1.0
    format: str = ""
    depth_source: str = ""
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    stored: StoredFiles | None = None

    def __repr__(self) -> str:
        height, width = self.cameras.size
        return f"Scene({self.name!r}, {len(self)} views of {width}x{height})"

    @classmethod
    def from_arrays(
        cls,
        images: Any,
        camera_to_world: Any,
        focal: Any,
        depth_range: Any,
        *,
        principal_point: Any = None,
        test_views: Sequence[int] | None = None,
        name: str = "arrays",
    ) -> Scene:
        """Builds a scene in the world frame and units of its poses, without resampling images.

        Args:
            images: (views, height, width, 3) uint8, or floats in [0, 1] that are rounded to uint8.
            camera_to_world: (views, 4, 4) or (views, 3, 4), with x right, y down and z forward.
            focal: Focal length in pixels: a scalar, (fx, fy), or (views, 2).
            depth_range: (near, far), or (views, 2).
            principal_point: (cx, cy) or (views, 2), with pixel centers at integer coordinates.
                Defaults to the image center.
            test_views: Indices of the held-out views. Defaults to every 8th view.
            name: Scene name, for messages.
        """
        images_uint8 = _convert_images(images)
        count, height, width, _ = images_uint8.shape
        if (shape := np.shape(camera_to_world)) not in ((count, 4, 4), (count, 3, 4)):
            raise UserError(
                f"camera_to_world has shape {shape}, but {count} images need ({count}, 4, 4)."
            )
        views, image_center = range(count), ((width - 1) / 2, (height - 1) / 2)
        poses: Any = to_homogeneous(normalize_poses(camera_to_world, "camera_to_world", views))
        cameras = Camera(
            focal=_broadcast_pairs("focal", focal, count),
            principal_point=_broadcast_pairs(
                "principal_point",
                image_center if principal_point is None else principal_point,
                count,
            ),
            camera_to_world=poses.astype(np.float32),
            depth_range=_broadcast_pairs("depth_range", depth_range, count),
            size=(height, width),
        )
        check_cameras(cameras, name, views)
        test_indices = tuple(
            map(int, views[::TEST_VIEW_STRIDE] if test_views is None else test_views)
        )
        source_indices = tuple(view for view in views if view not in test_indices)
        bounds = np.array(cameras.depth_range)
        scene = cls(name, cameras, list(images_uint8), bounds, test_indices, source_indices)
        for view in test_indices:
            scene.check_view_index(view, "test_views")
        return scene

    def __len__(self) -> int:
        return len(self.images_uint8)

    def camera(self, index: int) -> Camera:
        """Returns the camera of view `index`, on the default device."""
        self.check_view_index(index)
        return jax.device_put(self.cameras[index])

    def image(self, index: int) -> np.ndarray:
        """Returns the image of view `index` as (height, width, 3) float32 in [0, 1]."""
        self.check_view_index(index)
        return self.images_uint8[index] / np.float32(255)

    def views(self, indices: Sequence[int]) -> Views:
        """Returns the stacked images and cameras of the views `indices`, on the default device."""
        images: Any = np.stack([self.image(index) for index in indices])
        return jax.device_put(Views(images, self.cameras[np.array(indices)]))

    def nearest_sources(
        self, target: int, count: int = SceneConfig.num_sources, norm: int = SceneConfig.source_norm
    ) -> tuple[int, ...]:
        """Returns the indices of the `count` source views nearest to view `target`, nearest first.

        `norm` is the order of the distance norm (1 or 2). Test views and `target` are excluded.
        """
        return self._take_sources(count, self.rank_sources(target, norm), f"view {target}")

    def central_sources(
        self,
        count: int = SceneConfig.num_sources,
        norm: int = SceneConfig.source_norm,
        exclude: Sequence[int] = (),
    ) -> tuple[int, ...]:
        """Returns one source set for all targets: the `count` views nearest to their centroid.

        `norm` is the order of the distance norm (1 or 2). The candidates, and the views that
        define the centroid, are `known_views(without)`.
        """
        known = self.known_views(exclude)
        center = self._anchors[known].sum(axis=0) / max(len(known), 1)
        return self._take_sources(
            count, self._sort_by_distance(known, center, norm), "all the targets"
        )

    def known_views(self, exclude: Sequence[int] = ()) -> np.ndarray:
        """Returns the sorted source view indices, excluding test views and those in `exclude`.

        These are the only views that the attacker and the model may access.
        """
        return np.setdiff1d(np.array(self.source_views, int), [*exclude, *self.test_views])

    def rank_sources(self, target: int, norm: int = SceneConfig.source_norm) -> tuple[int, ...]:
        """Returns all source views of view `target`, by increasing L`norm` distance."""
        self.check_view_index(target)
        return self.rank_views(self.known_views([target]), target, norm)

    def rank_views(self, views: np.ndarray, target: int, norm: int) -> tuple[int, ...]:
        """Returns the indices `views` by increasing L`norm` distance from view `target`."""
        return self._sort_by_distance(views, self._anchors[target], norm)

    def format_depth_range(self) -> str:
        """Formats the rendered depth range as "NEAR to FAR", in the units of the camera file."""
        ranges = np.asarray(self.cameras.depth_range) / self.unit
        return f"{ranges.min():.3g} to {ranges.max():.3g}"

    @property
    def _anchors(self) -> np.ndarray:
        return np.asarray(self.cameras.position if self.anchors is None else self.anchors)

    def _sort_by_distance(
        self, views: np.ndarray, anchor: np.ndarray, norm: int
    ) -> tuple[int, ...]:
        distances = np.linalg.norm(self._anchors[views] - anchor, norm, axis=-1)
        return tuple(views[np.argsort(distances, kind="stable")].tolist())

    def _take_sources(
        self, count: int, views: tuple[int, ...], target_description: str
    ) -> tuple[int, ...]:
        if count > len(views):
            raise UserError(
                f"scene.num_sources is {count}, but {self.name} has only {len(views)} views "
                f"that can be sources of {target_description}. Lower scene.num_sources."
            )
        return views[:count]

    def check_view_index(self, index: int, field: str = "scene.targets") -> None:
        """Raises `UserError`, naming the config field `field`, if view `index` does not exist."""
        if not 0 <= index < len(self):
            raise UserError(
                f"{field}: view {index} is out of range; {self.name} has views 0 to "
                f"{len(self) - 1}."
            )


def _convert_images(images: Any) -> np.ndarray:
    if len({np.shape(image) for image in images}) != 1:
        raise UserError("images must contain one or more images, all of the same size.")
    images = np.asarray(images)
    _, *sides, channels = images.shape if images.ndim == 4 else (0, 0)
    if channels != 3 or not all(MIN_SIDE <= side <= MAX_SIDE for side in sides):
        raise UserError(
            f"images has shape {images.shape}, but must be (views, height, width, 3), "
            f"with sides from {MIN_SIDE} to {MAX_SIDE}."
        )
    if images.dtype == np.uint8:
        return images
    if not (images.dtype.kind == "f" and images.min() >= 0 and images.max() <= 1):
        raise UserError(
            f"images must be uint8, or floats from 0 to 1. Convert or rescale the {images.dtype} "
            "array."
        )
    return to_uint8(images)


def _broadcast_pairs(name: str, values: Any, count: int) -> Any:
    if (shape := np.shape(values)) not in ((), (2,), (count, 2)):
        raise UserError(f"{name} has shape {shape}, but must be one pair or ({count}, 2).")
    return np.broadcast_to(values, (count, 2)).astype(np.float32)
