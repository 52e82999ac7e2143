"""PRNG keys for a batch of rays: either one key for all of them, or one key per ray.

With one key per ray, a ray's samples do not depend on how the rays are chunked and sharded.
"""

from typing import Any

import jax
from jaxtyping import Array, Float, Key, PRNGKeyArray

RayKey = PRNGKeyArray | Key[Array, " rays"]


def has_key_per_ray(key: Any) -> bool:
    """A legacy uint32 key has an axis too, but is one key."""
    return (
        key is not None and key.ndim == 1 and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    )


def get_first_key(key: Any) -> Any:
    """Returns one key for the whole batch, or None if `key` is None."""
    return key[0] if has_key_per_ray(key) else key


def split_key(key: Any, count: int) -> list[Any]:
    """Returns `count` independent keys of the same form as `key`, which may be None."""
    if key is None:
        return [None] * count
    if has_key_per_ray(key):
        return list(jax.vmap(lambda ray_key: jax.random.split(ray_key, count), out_axes=1)(key))
    return list(jax.random.split(key, count))


def sample_uniform(key: Any, ray_count: int, count: int) -> Float[Array, "rays samples"]:
    """Returns `count` values in [0, 1) for each ray."""
    if has_key_per_ray(key):
        return jax.vmap(lambda ray_key: jax.random.uniform(ray_key, (count,)))(key)
    return jax.random.uniform(key, (ray_count, count))
