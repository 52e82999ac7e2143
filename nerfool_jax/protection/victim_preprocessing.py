"""A victim's resizing and JPEG compression, as a threat model with one random sample of them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from nerfool_jax.attacks.threat_models import ImagePerturbation, LInfinity
from nerfool_jax.defenses.jpeg import get_quantization_tables, imitate_jpeg
from nerfool_jax.geometry.cameras import Camera, Views
from nerfool_jax.scenes.image_io import Size

FILTERS = ("lanczos3", "cubic", "linear")
MAX_STRETCH = 1.125  # Some protocols resize 4:3 images to 3:2.
QUALITY_OFFSETS = (-10, 10)


class Preprocessing(struct.PyTreeNode):
    """Resizes views, and crops a window of one `size` so that all scales share a program.

    Attributes:
        size: The window's (height, width).
        scale: The (y, x) resize factors.
        corner: The window's (top, left) in the resized image.
        filter_index: The resampling filter, in `FILTERS`.
        jpeg_tables: The quantization tables, or None without compression.
    """

    size: Size = struct.field(pytree_node=False)
    scale: Float[Any, "2"]
    corner: Float[Any, "2"]
    filter_index: Int[Any, ""]
    jpeg_tables: Float[Any, "2 8 8"] | None

    @classmethod
    def sample(
        cls, rng: np.random.Generator, input_size: Size, size: Size, max_zoom: float, quality: int
    ) -> Preprocessing:
        """Draws a resolution from `size` to `max_zoom` times that, and a quality near `quality`."""
        stretch = MAX_STRETCH ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
        zoom = (max_zoom ** rng.uniform() * stretch).clip(1, max_zoom)
        resized = np.minimum(np.round(zoom * size), input_size)
        corner = rng.integers(resized - size + 1)
        if quality:
            quality = int(np.clip(quality + rng.integers(*QUALITY_OFFSETS, endpoint=True), 1, 100))
        return cls(
            size,
            (resized / input_size).astype(np.float32),
            corner.astype(np.float32),
            np.int32(rng.integers(len(FILTERS))),
            get_quantization_tables(quality) if quality else None,
        )

    @jax.jit
    def resample(self, views: Views) -> Views:
        """Returns the window of each of `views`."""
        resize = partial(
            jax.image.scale_and_translate,
            shape=(len(views.images), *self.size, 3),
            spatial_dims=(1, 2),
            scale=self.scale,
            translation=-self.corner,
        )
        branches = [partial(resize, method=method) for method in FILTERS]
        images = jax.lax.switch(self.filter_index, branches, views.images)
        return Views(images.clip(0, 1), self._transform_cameras(views.cameras))

    def _transform_cameras(self, cameras: Camera) -> Camera:
        scale, corner = self.scale[::-1], self.corner[::-1]
        return cameras.replace(
            focal=cameras.focal * scale,
            principal_point=(cameras.principal_point + 0.5) * scale - corner - 0.5,
            size=self.size,
        )


class PreprocessedLInfinity(LInfinity):
    """The L-infinity threat model on files that the victim preprocesses before it renders.

    Attributes:
        preprocessing: This step's sample of the victim's preprocessing.
        opacity: (views, height, width, 1) alpha, where the victim composites over a background.
    """

    preprocessing: Preprocessing = struct.field(kw_only=True)
    opacity: Float[Any, "views height width 1"] | None = None

    def apply(self, perturbation: ImagePerturbation, sources: Views) -> tuple[Views, Views]:
        visible: Array = perturbation if self.opacity is None else perturbation * self.opacity
        views = self.preprocessing.resample(sources.replace(images=sources.images + visible))
        if (tables := self.preprocessing.jpeg_tables) is not None:
            views = views.replace(images=imitate_jpeg(views.images, jnp.asarray(tables)))
        return views, views
