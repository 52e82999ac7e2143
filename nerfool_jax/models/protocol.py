"""The model interface for rendering, attacks and training: `encode` and a renderer."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
from flax import struct
from jaxtyping import Array, Bool, Float

from nerfool_jax import ops
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera, Rays, Views
from nerfool_jax.geometry.ray_keys import RayKey, get_first_key
from nerfool_jax.notebook import encode_png, summarize_fields
from nerfool_jax.runtime.sharding import (
    AxisName,
    gather_shards,
    get_axis_size,
    get_local_shard,
    list_divisors,
)

IMAGE_RAY_COST = 2**-30  # An image model's ray is only a lookup, so any batch is one chunk.


class Encoding(struct.PyTreeNode):
    """Encoded source views.

    The images affect a render through the encoder and through direct color sampling. Both paths
    are stored, so that an attack can perturb the encoder's input and leave the colors clean.
    """

    features: Any  # The pytree that `Network.encode` returned.
    sources: Views

    __repr__ = summarize_fields


class Samples(struct.PyTreeNode):
    """The per-sample inputs of volume rendering."""

    depths: Float[Array, "*rays samples"]
    shares: Float[Array, "*rays samples"]  # Compositing weights.
    rgb: Float[Array, "*rays samples 3"]


class RayOutputs(struct.PyTreeNode):
    """A model's outputs for a batch of rays.

    Attributes:
        rgb: Colors, nominally in [0, 1].
        depth: Z-depths, in scene units.
        valid: The loss mask: whether the source views cover enough of the ray.
        thickness: Optical thickness (negative log transmittance), if the model predicts density.
        coarse: The outputs of an earlier pass, which losses also include.
        samples: Per-sample values, if the model predicts density.
        rays: Set by an attack for its objective. Models leave it None.
    """

    rgb: Float[Array, "*rays 3"]
    depth: Float[Array, "*rays"]
    valid: Bool[Array, "*rays"]
    thickness: Float[Array, "*rays"] | None = None
    coarse: "RayOutputs | None" = None
    samples: Samples | None = None
    rays: Rays | None = None

    def passes(self) -> list["RayOutputs"]:
        """Returns the outputs of all passes, from coarse to fine."""
        return [self] if self.coarse is None else [*self.coarse.passes(), self]


class Rendering(struct.PyTreeNode):
    """A rendered view: RGB colors, nominally in [0, 1], and z-depths in scene units.

    An image model may also return each pixel's optical `thickness`, as in `RayOutputs`. Attacks
    read it, and `render_view` omits it.
    """

    rgb: Float[Array, "*pixels 3"]
    depth: Float[Array, "*pixels"]
    thickness: Float[Array, "*pixels"] | None = None

    __repr__ = summarize_fields

    def _repr_png_(self) -> bytes | None:
        return encode_png([[self.rgb]])


class Capabilities(NamedTuple):
    """What an attack can use of a model. A JAX network has everything."""

    has_depth: bool = True
    has_features: bool = True
    has_pose_gradient: bool = True


class ImageNetwork(Protocol):
    """An architecture whose pixels are not independent. It is hashable, like a `Network`."""

    def encode(self, params: Any, sources: Views) -> Any:
        """Returns a pytree of arrays. Runs once per set of source views."""

    def render_image(
        self, params: Any, encoding: Encoding, camera: Camera, key: Array | None
    ) -> Rendering:
        """Renders all of `camera`'s pixels. `key` enables training-time randomness."""


class Network(Protocol):
    """An architecture. It must be hashable: equal networks share their compiled programs.

    Optional class attributes tune speed and memory:
    - `encodes_views_separately = True` declares that `encode` is independent per view and returns
      arrays with views on the leading axis, so that the views can be sharded over the devices.
    - Alternatively, the integer `encoding_parts` declares that `encode` shards its computation.
      Its third argument, `axis_name`, is None or a mesh axis whose size divides `encoding_parts`.
      Every device returns the full result.
    - `ray_cost` (default 1) is the relative memory cost of a ray. Higher costs give smaller chunks.
    - `takes_key_per_ray = True` makes training pass `render_rays` a key of shape (rays,), so that
      the update does not depend on how many devices share an example.

    To support `mix`, a network returns `samples` and defines
    `sample_colors(params, encoding, rays, depths)`, which returns `samples.rgb` at `depths`.
    """

    def encode(self, params: Any, sources: Views) -> Any:
        """Returns a pytree of arrays. Runs once per set of source views."""

    def render_rays(
        self, params: Any, encoding: Encoding, rays: Rays, key: RayKey | None
    ) -> RayOutputs:
        """Renders a flat batch of independent `rays`. `key` enables training-time randomness."""


class Model(struct.PyTreeNode):
    """A network with its weights. It is a pytree, so it passes through `jax.jit` and `jax.grad`."""

    network: Network | ImageNetwork = struct.field(pytree_node=False)
    params: Any
    bfloat16: bool = struct.field(pytree_node=False, default=False)  # Mixed-precision ray matmuls.

    __repr__ = summarize_fields

    @property
    def renders_images(self) -> bool:
        """Whether this is an image model, which has `render_image` and no `render_rays`."""
        return not hasattr(self.network, "render_rays")

    def get_capabilities(self, sources: Views) -> Capabilities:
        """A wrapped model, which JAX cannot trace, finds out by rendering once, and may raise."""
        return getattr(self.network, "get_capabilities", lambda _: Capabilities())(sources)

    def encode(self, sources: Views, axis_name: AxisName = None) -> Encoding:
        """Encodes `sources`. Under `shard_map`, shards over `axis_name` and gathers the result."""
        view_count = len(sources.images)
        if self.get_encoder_fraction(view_count, get_axis_size(axis_name)) == 1:
            features = _encode(self, sources, None)
        elif self.shards_views:
            local_features = _encode(self, get_local_shard(sources, axis_name), None)
            features = gather_shards(local_features, axis_name, view_count)
        else:
            features = _encode(self, sources, axis_name)
        return Encoding(features, sources)

    def render_rays(self, encoding: Encoding, rays: Rays, key: RayKey | None = None) -> RayOutputs:
        """Renders a flat batch of `rays` without chunking. `key` enables jitter and dropout."""
        return _render_rays(self, encoding, rays, key)

    def render_image(
        self, encoding: Encoding, camera: Camera, key: Array | None = None
    ) -> Rendering:
        """Renders all of `camera`'s pixels with an image model."""
        return _render_image(self, encoding, camera, key)

    def disable_dropout(self) -> Model:
        """Returns a model in which a key only jitters the samples."""
        network: Any = self.network
        if not getattr(network, "dropout", 0):
            return self
        return self.replace(network=dataclasses.replace(network, dropout=0.0))

    def ray_cost(self, sources: Views) -> float:
        """Returns the relative memory cost of one ray, which grows with more than 4 `sources`."""
        if self.renders_images:
            return IMAGE_RAY_COST
        return getattr(self.network, "ray_cost", 1) * max(1, len(sources.images) / 4)

    @property
    def shards_views(self) -> bool:
        """Whether encoding can be sharded over the source views."""
        is_separable = getattr(self.network, "encodes_views_separately", False)
        return is_separable and not hasattr(self.network, "encoding_parts")

    def get_encoder_fraction(self, view_count: int, axis_size: int) -> float:
        """Returns the fraction of the encoder's work that each of `axis_size` devices does."""
        if self.shards_views:
            return -(-view_count // axis_size) / view_count
        return 1 if getattr(self.network, "encoding_parts", 1) % axis_size else 1 / axis_size


def choose_encoder_size(models: Sequence[Model], view_count: int, device_count: int) -> int:
    """Returns the smallest divisor of `device_count` that minimizes per-device encoder work."""
    return min(
        list_divisors(device_count),
        key=lambda size: sum(model.get_encoder_fraction(view_count, size) for model in models),
    )


# These functions are jitted so that all calling programs share one trace of the network.
@partial(jax.jit, static_argnames="axis_name")
def _encode(model: Model, sources: Views, axis_name: AxisName) -> Any:
    encode: Any = model.network.encode
    if hasattr(model.network, "encoding_parts"):
        return encode(model.params, sources, axis_name)
    return encode(model.params, sources)


@jax.jit
def _render_rays(model: Model, encoding: Encoding, rays: Rays, key: RayKey | None) -> RayOutputs:
    network: Any = model.network
    if not getattr(network, "takes_key_per_ray", False):
        key = get_first_key(key)
    with ops.use_matmul_precision(bfloat16=model.bfloat16):
        return network.render_rays(model.params, encoding, rays, key)


@jax.jit
def _render_image(model: Model, encoding: Encoding, camera: Camera, key: Array | None) -> Rendering:
    network: Any = model.network
    if not hasattr(network, "render_image"):
        raise UserError(f"{type(network).__name__} has neither render_rays nor render_image.")
    with ops.use_matmul_precision(bfloat16=model.bfloat16):
        result = network.render_image(model.params, encoding, camera, key)
    match result:
        case (rgb, depth) | {"rgb": rgb, "depth": depth} | object(rgb=rgb, depth=depth) if (
            rgb.shape == (*camera.size, 3) and depth.shape == camera.size
        ):
            return Rendering(rgb, depth, getattr(result, "thickness", None))
    raise UserError(
        f"{type(network).__name__}.render_image must return rgb of shape {(*camera.size, 3)} and "
        f"depth of shape {camera.size}, not {jax.tree.map(jax.typeof, result)}."
    )
