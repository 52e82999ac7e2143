"""The device mesh, and the collectives that functions under `shard_map` use.

The mesh has two axes. The encoder's work (source views, or the planes of a cost volume) is sharded
over `ENCODER_AXIS` and repeated along `REPLICA_AXIS`. Rays are sharded over both, `RAY_AXES`.
An `axis_name` of None means that there is no mesh, as under a caller's `jit` or `vmap`.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

REPLICA_AXIS, ENCODER_AXIS = RAY_AXES = "replica", "encoder"

type AxisName = str | tuple[str, ...] | None

_spans_hosts = ContextVar("spans_hosts", default=False)


@contextlib.contextmanager
def use_all_hosts() -> Iterator[None]:
    """Shards the rays of renders and attacks over all hosts, which must make the same calls."""
    token = _spans_hosts.set(True)
    try:
        yield
    finally:
        _spans_hosts.reset(token)


def list_devices_by_host(device_count: int) -> np.ndarray:
    """Returns the first `device_count` devices of every host, as (hosts, `device_count`)."""
    return np.array([jax.local_devices(host)[:device_count] for host in range(jax.process_count())])


def make_mesh(device_count: int, encoder_size: int = 1) -> Mesh:
    """Returns a mesh of the first `device_count` local devices, which `encoder_size` divides."""
    devices = np.array(jax.local_devices()[:device_count])
    return Mesh(devices.reshape(-1, encoder_size), RAY_AXES)


def make_ray_mesh(device_count: int, encoder_size: int = 1) -> Mesh:
    """Like `make_mesh`, but under `use_all_hosts` it has that many devices of every host."""
    if not _spans_hosts.get():
        return make_mesh(device_count, encoder_size)
    return Mesh(list_devices_by_host(device_count).reshape(-1, encoder_size), RAY_AXES)


def list_divisors(count: int) -> list[int]:
    """Returns the divisors of `count` in increasing order."""
    return [divisor for divisor in range(1, count + 1) if count % divisor == 0]


def replicate[Tree](tree: Tree, mesh: Mesh) -> Tree:
    """Copies `tree` to every device of `mesh`, once rather than at every call."""
    tree = jax.device_put(tree, NamedSharding(mesh.local_mesh, jax.P()))
    if not mesh.is_multi_process:
        return tree
    # Every host has the values, so none are sent.
    return jax.tree.map(
        lambda x: jax.make_array_from_single_device_arrays(
            x.shape, NamedSharding(mesh, jax.P()), [shard.data for shard in x.addressable_shards]
        ),
        tree,
    )


def unreplicate[Tree](tree: Tree) -> Tree:
    """Moves `tree` to the first device. JAX would run any later operation on the whole mesh.

    An array that spans several hosts must be replicated.
    """
    local_tree = jax.tree.map(
        lambda x: x if getattr(x, "is_fully_addressable", True) else x.addressable_data(0), tree
    )
    return jax.device_put(local_tree, jax.local_devices()[0])


def map_replicated[Tree](function: Callable[..., Tree], mesh: Mesh) -> Callable[..., Tree]:
    """`shard_map` of a function that shards its own work, so its inputs and outputs are whole."""
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)


def is_traced(*trees: Any) -> bool:
    """Whether a caller's `jit`, `vmap` or `grad` is active, which rules out a loop on the host."""
    probe = jax.device_put(0)  # Under `jit` this is traced even if the trees are all constants.
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((trees, probe)))


def pad_to_multiple[Tree](tree: Tree, multiple: int) -> Tree:
    """Repeats the last entry of the leading axis until `multiple` divides its length."""
    return jax.tree.map(
        lambda x: jnp.concatenate([x, jnp.repeat(x[-1:], -len(x) % multiple, axis=0)]), tree
    )


def split_chunks[Tree](tree: Tree, chunk_count: int) -> Tree:
    """Pads the leading axis and reshapes it to (chunk_count, -1)."""
    padded = pad_to_multiple(tree, chunk_count)
    return jax.tree.map(lambda x: x.reshape(chunk_count, -1, *x.shape[1:]), padded)


def merge_chunks[Tree](tree: Tree, length: int) -> Tree:
    """Inverts `split_chunks`, given the original `length`."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length], tree)


def get_encoder_axis(ray_axes: AxisName) -> AxisName:
    """Returns `ENCODER_AXIS`, or None if `ray_axes` is None."""
    return None if ray_axes is None else ENCODER_AXIS


def get_axis_size(axis_name: AxisName) -> int:
    return 1 if axis_name is None else jax.lax.axis_size(axis_name)


def get_local_shard[Tree](tree: Tree, axis_name: AxisName) -> Tree:
    """Returns this device's slice of the leading axis, which is padded to equal slices."""
    if (shard_count := get_axis_size(axis_name)) == 1:
        return tree
    index = jax.lax.axis_index(axis_name)
    return jax.tree.map(lambda x: x[index], split_chunks(tree, shard_count))


def gather_shards[Tree](tree: Tree, axis_name: AxisName, length: int) -> Tree:
    """Inverts `get_local_shard`, given the original `length`."""
    if get_axis_size(axis_name) == 1:
        return tree
    return merge_chunks(jax.lax.all_gather(tree, axis_name), length)


def sum_over_devices[Tree](tree: Tree, axis_name: AxisName) -> Tree:
    return tree if get_axis_size(axis_name) == 1 else jax.lax.psum(tree, axis_name)


def exchange_halo(
    shard: jax.Array, axis_name: AxisName, width: int = 1
) -> tuple[jax.Array, jax.Array]:
    """Returns the `width` entries that precede and that follow `shard`; zeros at the two ends."""
    if (shard_count := get_axis_size(axis_name)) == 1:
        return jnp.zeros_like(shard[:width]), jnp.zeros_like(shard[:width])
    ring = [(index, (index + 1) % shard_count) for index in range(shard_count)]
    before = jax.lax.ppermute(shard[-width:], axis_name, ring)
    after = jax.lax.ppermute(shard[:width], axis_name, [pair[::-1] for pair in ring])
    index = jax.lax.axis_index(axis_name)
    return jnp.where(index > 0, before, 0), jnp.where(index < shard_count - 1, after, 0)


def convolve_shard(
    convolution: Callable[[jax.Array], jax.Array],
    shard: jax.Array,
    axis_name: AxisName,
    stride: int = 1,
) -> jax.Array:
    """Returns this device's shard of a zero-padded, 3-tap `convolution` along the leading axis."""
    if get_axis_size(axis_name) == 1:
        return convolution(shard)
    before, after = exchange_halo(shard, axis_name, stride)
    output = convolution(jnp.concatenate([before, shard, after]))
    halo_width = len(output) * stride // (len(shard) + 2 * stride)
    return output[halo_width:-halo_width]
