"""Assigns a training batch to hosts and devices, and maps a function over them with `pmap`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from nerfool_jax.models.protocol import Model, choose_encoder_size
from nerfool_jax.runtime.profile import get_profile
from nerfool_jax.runtime.sharding import RAY_AXES, AxisName, list_devices_by_host, list_divisors

BATCH_AXIS = "batch"


@dataclass(frozen=True)
class DeviceLayout:
    """The device mesh. Each index of `BATCH_AXIS` accumulates its examples' gradients."""

    batch_size: int  # Summed over all hosts.
    local_shape: tuple[int, int, int]  # One host's extent along `BATCH_AXIS` and `RAY_AXES`.
    hosts_per_example: int = 1  # Consecutive hosts that load the same examples, and share the rays.

    @property
    def local_batch_indices(self) -> range:
        """The indices within each batch that this host processes."""
        length = self.batch_size * self.hosts_per_example // jax.process_count()
        start = jax.process_index() // self.hosts_per_example * length
        return range(start, start + length)

    @property
    def devices_per_example(self) -> int:
        """The number of devices that shard one example's rays."""
        return self.hosts_per_example * math.prod(self.local_shape[1:])

    @property
    def local_device_count(self) -> int:
        """The number of devices in use on each host."""
        return math.prod(self.local_shape)

    @property
    def ray_axes(self) -> AxisName:
        """The mesh axes that shard one example's rays, or None if each has one device."""
        return RAY_AXES if self.devices_per_example > 1 else None

    def format_devices(self) -> str:
        """Returns how many of which devices are in use."""
        kind, host_count = jax.local_devices()[0].device_kind, jax.process_count()
        hosts = f" on {host_count} hosts" if host_count > 1 else ""
        return f"{self._mesh.size} of {jax.device_count()} devices ({kind}){hosts}"

    def format_batch(self) -> str:
        """Returns the global batch size, and how the devices divide it."""
        if self.devices_per_example > 1:
            return f"{self.batch_size}, with {self.devices_per_example} devices per example"
        return f"{self.batch_size}, with {self.batch_size // self._mesh.size} per device"

    def format_summary(self) -> str:
        """Returns one line with the devices and the batch size."""
        return f"Using {self.format_devices()}. The batch size is {self.format_batch()}."

    def map_over_devices(self, function: Callable[..., Any], **options: Any) -> Any:
        """Returns `jax.pmap(function, **options)` over the devices of all hosts.

        `pmap` has only one axis, and across hosts it takes no compiler options, so those layouts
        use the equivalent `shard_map`.
        """
        mesh = self._mesh
        if self._uses_pmap:
            return jax.pmap(function, BATCH_AXIS, devices=list(mesh.devices.flat), **options)

        def run_on_device(*shards: Any) -> Any:
            outputs = function(*jax.tree.map(lambda x: x[0], shards))
            return jax.tree.map(lambda x: x[None], outputs)

        spec = jax.P(mesh.axis_names)
        return jax.jit(
            jax.shard_map(run_on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False),
            **options,
        )

    def replicate(self, tree: Any) -> Any:
        """Adds a leading local-device axis to each leaf of `tree`, on the host."""
        return jax.tree.map(
            lambda x: np.broadcast_to(x, (self.local_device_count, *np.shape(x))), tree
        )

    def split_batch(self, tree: Any) -> Any:
        """Reshapes leaves from (local batch, ...) to (local devices, examples per device, ...)."""
        group_count, copy_count = self.local_shape[0], math.prod(self.local_shape[1:])
        groups = jax.tree.map(lambda x: x.reshape(group_count, -1, *x.shape[1:]), tree)
        if copy_count == 1:
            return groups
        return jax.tree.map(lambda x: x.repeat(copy_count, axis=0), groups)

    def put_on_devices(self, tree: Any) -> Any:
        """Sends each local device its entry of the leading axis, as `map_over_devices` expects."""
        if self._uses_pmap:
            return self.map_over_devices(_identity)(tree)
        mesh = self._mesh
        sharding = NamedSharding(mesh, jax.P(mesh.axis_names))
        return jax.make_array_from_process_local_data(sharding, tree)

    @property
    def _uses_pmap(self) -> bool:
        return self.devices_per_example == 1 and jax.process_count() == 1

    @cached_property
    def _mesh(self) -> Mesh:
        devices = list_devices_by_host(self.local_device_count)
        grid = devices.reshape(-1, self.hosts_per_example, *self.local_shape).swapaxes(1, 2)
        replica_size = self.devices_per_example // self.local_shape[2]
        return Mesh(grid.reshape(-1, replica_size, self.local_shape[2]), (BATCH_AXIS, *RAY_AXES))


def choose_device_layout(
    batch_size: int, model: Model, view_count: int, local_device_count: int, host_count: int = 1
) -> DeviceLayout:
    """Gives each example a device if there are enough. Extra devices shard an example's rays.

    Args:
        batch_size: The global batch size.
        model: Determines how the encoder can be sharded.
        view_count: The number of source views per example.
        local_device_count: The number of available devices per host.
        host_count: The number of hosts, which need not divide `batch_size`.
    """
    group_count = math.gcd(batch_size, host_count)  # Groups of hosts that share their examples.
    device_count = get_profile().limit_gradient_devices(local_device_count)
    batch_axis_size = max(n for n in list_divisors(batch_size // group_count) if n <= device_count)
    ray_axes_size = 1 if model.renders_images else device_count // batch_axis_size
    encoder_size = choose_encoder_size([model], view_count, ray_axes_size)
    local_shape = batch_axis_size, ray_axes_size // encoder_size, encoder_size
    return DeviceLayout(batch_size, local_shape, host_count // group_count)


def unreplicate(tree: Any) -> Any:
    """Returns the first device's values as NumPy copies, which outlive donated device buffers."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def _identity[Tree](tree: Tree) -> Tree:
    return tree
