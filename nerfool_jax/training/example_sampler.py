"""Samples training examples: pixels of a target view and augmented source views."""

from dataclasses import dataclass

import numpy as np
from flax import struct
from jaxtyping import Array, Float, UInt8

from nerfool_jax.errors import SceneTooSmallError
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.scenes.image_io import Size, format_size
from nerfool_jax.scenes.scene import Scene

# Both as in the reference implementations. The source views are sampled from a pool of the nearest
# 1, 2 or 3 times `source_count` views, with these probabilities.
POOL_PROBABILITIES = (0.2, 0.45, 0.35)
TARGET_AS_SOURCE_PROBABILITY = 0.005


class Example(struct.PyTreeNode):
    """A training example. Colors stay uint8 until they reach the device, for 4x less transfer."""

    source_images: UInt8[Array | np.ndarray, "*batch views height width 3"]
    source_cameras: Camera
    target_camera: Camera
    pixels: Float[Array | np.ndarray, "*batch rays 2"]  # (x, y) in the cropped target view.
    colors: UInt8[Array | np.ndarray, "*batch rays 3"]  # The ground truth at `pixels`.


@dataclass(frozen=True)
class ExampleSampler:
    """Samples examples of one fixed shape, so that the train step compiles once."""

    crop_size: Size  # (height, width) in pixels.
    ray_count: int
    source_count: int
    source_norm: int  # The order of the norm that ranks source views by distance.
    flip: bool  # Whether half of the examples are flipped horizontally.

    def check_scene(self, scene: Scene) -> None:
        """Raises `SceneTooSmallError` if `scene` has too low a resolution or too few views."""
        if np.greater(self.crop_size, scene.cameras.size).any():
            raise SceneTooSmallError(
                f"train.crop is {format_size(self.crop_size)}, but {scene.name} is only "
                f"{format_size(scene.cameras.size)}. Lower train.crop or the collection's factor."
            )
        if (view_count := len(scene.known_views())) <= self.source_count:
            raise SceneTooSmallError(
                f"scene.num_sources is {self.source_count}, but {scene.name} has only "
                f"{view_count} training views, including the target. Lower scene.num_sources."
            )

    def sample_example(self, scene: Scene, rng: np.random.Generator) -> Example:
        """Samples views, one random crop and flip for all of them, and the target's pixels."""
        views = self.sample_views(scene, rng)
        crop_offset = rng.integers(np.subtract(scene.cameras.size, self.crop_size), endpoint=True)
        (top, left), (height, width) = crop_offset, self.crop_size
        is_flipped = self.flip and rng.random() < 0.5
        images = np.empty((len(views), height, width, 3), np.uint8)
        for image, view in zip(images, views, strict=True):
            _copy_image(
                scene.images_uint8[view][top : top + height, left : left + width], image, is_flipped
            )
        cameras = scene.cameras[np.array(views)]
        focal = cameras.focal
        principal_point = cameras.principal_point - crop_offset[::-1].astype(np.float32)
        if is_flipped:  # A negative focal length flips the x axis.
            signs = np.array([-1, 1], np.float32)
            focal = focal * signs
            principal_point = principal_point * signs + np.array([width - 1, 0], np.float32)
        cameras = cameras.replace(focal=focal, principal_point=principal_point, size=self.crop_size)

        pixel_count = height * width
        indices = rng.choice(pixel_count, self.ray_count, replace=self.ray_count > pixel_count)
        y, x = np.divmod(np.sort(indices), width)
        pixels = np.stack([x, y], axis=-1).astype(np.float32)
        return Example(images[1:], cameras[1:], cameras[0], pixels, images[0, y, x])

    def sample_views(self, scene: Scene, rng: np.random.Generator) -> list[int]:
        """Returns the index of a target view, then those of its source views, nearest first."""
        target = int(rng.choice(scene.known_views()))
        pool_factor = 1 + rng.choice(len(POOL_PROBABILITIES), p=POOL_PROBABILITIES)
        pool = scene.rank_sources(target, self.source_norm)[: pool_factor * self.source_count]
        ranks = np.sort(rng.choice(len(pool), self.source_count, replace=False))
        sources = [pool[rank] for rank in ranks]
        if rng.random() < TARGET_AS_SOURCE_PROBABILITY:
            sources = [target, *sources[:-1]]
        return [target, *sources]


def _copy_image(source: np.ndarray, destination: np.ndarray, flip: bool) -> None:
    if not flip:
        destination[:] = source
        return
    for channel in range(3):  # NumPy's inner loop would otherwise run over one pixel's 3 bytes.
        destination[..., channel] = source[:, ::-1, channel]
