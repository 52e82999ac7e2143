"""A Flax NNX module as an image model. This file is also a config:

    nerfool attack --config examples/nnx_model.py
    nerfool train --config examples/nnx_model.py --config.train.steps=100 --config.output_dir=mine

It is plane-sweep stereo, with learned features for the matching cost.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

import nerfool_jax as nj
from nerfool_jax.config import start_from


class Stereo(nnx.Module):
    def __init__(self, rngs):
        self.encoder = nnx.Conv(3, 8, kernel_size=(5, 5), rngs=rngs)
        self.log_sharpness = nnx.Param(jnp.float32(7))

    def render(self, encoding, camera):
        rays = camera.rays(camera.pixels().reshape(-1, 2))
        depths = nj.sample_inverse_depth(rays.depth_range, 32)
        observed = nj.observe(encoding.sources, encoding.features, rays, depths)
        costs = observed.features.var(axis=0).mean(axis=-1)
        weights = jax.nn.softmax(-jnp.exp(self.log_sharpness[...]) * costs)
        rgb = (weights[..., None] * observed.rgb.mean(axis=0)).sum(axis=1)
        depth = (weights * depths).sum(axis=1)
        return nj.Rendering(rgb.reshape(*camera.size, 3), depth.reshape(camera.size))


@dataclass(frozen=True)
class StereoNetwork:
    """The pure functions that `nj.Model` needs. Each rebuilds the module from its parameters."""

    def encode(self, params, sources):
        return merge_module(params).encoder(sources.images)

    def render_image(self, params, encoding, camera, key):
        return merge_module(params).render(encoding, camera)


def merge_module(params):
    graph, state = nnx.split(nnx.eval_shape(lambda: Stereo(nnx.Rngs(0))))
    nnx.replace_by_pure_dict(state, params)
    return nnx.merge(graph, state)


def load(weights=""):
    """Returns the model. `weights` is `model.weights`: empty, or a directory saved by `train`."""
    initial = nnx.to_pure_dict(nnx.state(Stereo(nnx.Rngs(0))))
    return nj.Model(StereoNetwork(), nj.load_params(weights) if weights else initial)


def get_config(variant=""):
    config = start_from("demo", variant)
    config.model.weights, config.model.loader = "", load
    config.train.crop = ()
    return config
