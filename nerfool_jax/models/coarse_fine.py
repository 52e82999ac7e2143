"""The base class of IBRNet and GNT: an image encoder, a coarse pass and an optional fine pass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Rays, Views
from nerfool_jax.geometry.ray_keys import RayKey, get_first_key, split_key
from nerfool_jax.geometry.ray_sampling import sample_hierarchical, sample_inverse_depth
from nerfool_jax.models.epipolar import Observations, observe
from nerfool_jax.models.field_ranges import NON_NEGATIVE
from nerfool_jax.models.protocol import Encoding, RayOutputs
from nerfool_jax.models.resunet import ResUNet


@dataclass(frozen=True)
class CoarseFineNetwork(ABC):
    """A network with NeRF's hierarchical sampling over epipolar image features.

    Attributes:
        encoder_width: The channel count of the ResUNet's first stage.
        coarse_features: The feature channel count of the coarse pass.
        fine_features: The feature channel count of the fine pass. 0 disables that pass.
        samples: Samples per ray in the coarse pass.
        fine_samples: Additional importance samples. The fine pass renders both sets.
    """

    encodes_views_separately: ClassVar[bool] = True
    takes_key_per_ray: ClassVar[bool] = True

    encoder_width: int = 64
    coarse_features: int = 32
    fine_features: int = field(default=32, metadata=NON_NEGATIVE)
    samples: int = 64
    fine_samples: int = field(default=64, metadata=NON_NEGATIVE)

    @abstractmethod
    def make_ray_network(self, training: bool) -> nn.Module:
        """Returns a module from (observations, rays, depths) to (outputs, sample weights)."""

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        """Returns randomly initialized parameters."""
        encoder_key, *keys = jax.random.split(key, 3)
        params = {"encoder": self._encoder.init(encoder_key, jnp.zeros((1, 32, 32, 3)))["params"]}
        rays = Rays(jnp.zeros((1, 3)), jnp.ones((1, 3)), jnp.ones((1, 2)))
        for pass_key, (name, (width, sample_count)) in zip(
            keys, self._passes.items(), strict=False
        ):
            scalars, vectors, features = (
                jnp.zeros((1, 1, sample_count, *shape)) for shape in ([], [3], [width])
            )
            dummy_observations = Observations(vectors, features, scalars > 0, vectors, scalars)
            network = self.make_ray_network(training=False)
            params[name] = network.init(pass_key, dummy_observations, rays, scalars[0])["params"]
        return params

    def resample(self, params: Any, samples: int) -> tuple[Self, Any]:
        """Returns the network and parameters that render the same field with `samples`."""
        return replace(self, samples=samples), params

    def encode(self, params: Any, sources: Views) -> dict[str, Array]:
        """Returns each pass's feature maps, with shape (views, height / 4, width / 4, channels)."""
        feature_maps = ops.apply_module(self._encoder, params["encoder"], sources.images)
        pass_features = jnp.split(feature_maps, [self.coarse_features], axis=-1)
        return dict(zip(self._passes, pass_features, strict=False))

    def render_rays(
        self, params: Any, encoding: Encoding, rays: Rays, key: RayKey | None
    ) -> RayOutputs:
        """Returns the last pass's outputs. `key` enables stratified sampling and dropout."""
        keys = iter(split_key(key, 4))
        render_pass = partial(self._render_pass, params, encoding, rays)
        depths = sample_inverse_depth(rays.depth_range, self.samples, next(keys))
        coarse, weights = render_pass("coarse", depths, next(keys))
        if not self.fine_features:
            return coarse
        depths = sample_hierarchical(depths, weights, self.fine_samples, next(keys))
        return render_pass("fine", depths, next(keys))[0].replace(coarse=coarse)

    def _render_pass(
        self, params: Any, encoding: Encoding, rays: Rays, name: str, depths: Array, key: Any
    ) -> Any:
        network = self.make_ray_network(training=key is not None)
        observations = observe(encoding.sources, encoding.features[name], rays, depths)
        dropout_key = get_first_key(key)
        return ops.apply_module(network, params[name], observations, rays, depths, key=dropout_key)

    @property
    def _encoder(self) -> ResUNet:
        return ResUNet(self.coarse_features + self.fine_features, self.encoder_width)

    @property
    def _passes(self) -> dict[str, tuple[int, int]]:
        """Maps each pass's name to its feature channel count and sample count."""
        passes = {"coarse": (self.coarse_features, self.samples)}
        if self.fine_features:
            passes["fine"] = (self.fine_features, self.samples + self.fine_samples)
        return passes
