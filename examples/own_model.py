"""A minimal custom model: `encode` and `render_rays` enable rendering, attacks and training.

It is classical plane-sweep stereo: each ray gets the source views' mean color, weighted toward the
depths of lowest feature variance. This file is also a config:

    nerfool attack --config examples/own_model.py --config.scene.path=generated/0
    nerfool train --config examples/own_model.py --config.train.steps=100 --config.output_dir=mine
    nerfool audit --config examples/own_model.py --config.model.weights=mine/weights

From Python, `load()` returns a model for `nj.render_view` and `nj.run_attack`.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import nerfool_jax as nj
from nerfool_jax.config import defaults


@dataclass(frozen=True)  # Hashable, as a static argument of `jax.jit` must be.
class Stereo:
    samples: int = 32

    def encode(self, params, sources):
        """Returns (views, height, width, 15) features: each pixel's RGB and four neighbors'."""
        shifts = [(0, 0), (0, 2), (0, -2), (2, 0), (-2, 0)]
        return jnp.concatenate([jnp.roll(sources.images, s, axis=(1, 2)) for s in shifts], axis=-1)

    def render_rays(self, params, encoding, rays, key):
        """Returns `rgb` (rays, 3), `depth` (rays,) and `valid` (rays,) for a flat ray batch."""
        depths = nj.sample_inverse_depth(rays.depth_range, self.samples, key)
        observed = nj.observe(encoding.sources, encoding.features, rays, depths)
        variance = observed.features.var(axis=0).mean(axis=-1)
        weights = jax.nn.softmax(-params["sharpness"] * variance)
        return nj.RayOutputs(
            rgb=(weights[..., None] * observed.rgb.mean(axis=0)).sum(axis=1),
            depth=(weights * depths).sum(axis=1),
            valid=observed.seen.any(axis=(0, 2)),
        )


def load(weights=""):
    """Returns the model. `weights` is `model.weights`: empty, or a directory saved by `train`."""
    params = nj.load_params(weights) if weights else {"sharpness": jnp.float32(2000)}
    return nj.Model(Stereo(), params)


def get_config(variant=""):
    config = defaults(variant)
    config.scene.path = "llff/fern"
    config.scene.factor = 8
    config.model.loader = load
    return config
