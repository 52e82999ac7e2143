"""Sharded computations match single-device results and use every device."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nerfool_jax as nj
from nerfool_jax import ops
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.models.ibrnet.network import IBRNet
from nerfool_jax.models.mvsnerf.network import MVSNeRF
from nerfool_jax.models.protocol import choose_encoder_size
from nerfool_jax.runtime import sharding
from tests.helpers.synthetic import write_case


@pytest.mark.parametrize(
    ("convolution", "stride"),
    [(ops.conv3d, 1), (partial(ops.conv3d, stride=2), 2), (ops.conv_transpose3d, 1)],
)
def test_convolve_shard_matches_unsharded_convolution(convolution, stride):
    rng = np.random.default_rng(0)
    volume, kernel = (rng.normal(size=s).astype("f") for s in [(8, 5, 4, 2), (3, 3, 3, 2, 2)])
    convolution = partial(convolution, kernel=kernel)
    # `vmap` emulates four devices, of which two have a neighbor on each side.
    convolve = partial(sharding.convolve_shard, convolution, axis_name="planes", stride=stride)
    shards = jax.jit(jax.vmap(convolve, axis_name="planes"))(volume.reshape(4, 2, 5, 4, 2))
    np.testing.assert_allclose(np.concatenate(shards), jax.jit(convolution)(volume), atol=1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_mvsnerf_volume_and_gradients_do_not_depend_on_the_mesh(tmp_path):
    config = write_case("mvsnerf", tmp_path)
    inputs = load_inputs(config)
    model, sources = nj.load_model(config.model.weights, planes=16), inputs.scene.views([7, 9, 6])
    assert choose_encoder_size([model], 3, 2) == 2

    def compute_gradients(model, images):
        def compute_loss(model, images):
            volume = model.encode(sources.replace(images=images), sharding.ENCODER_AXIS).features
            weights = jnp.sin(jnp.arange(volume.size)).reshape(volume.shape)
            return sharding.get_local_shard((volume * weights)[0], sharding.RAY_AXES).sum(), volume

        gradients, volume = jax.grad(compute_loss, (0, 1), has_aux=True)(model, images)
        return volume, *sharding.sum_over_devices(gradients, sharding.RAY_AXES)

    with nj.use_ops("xla"):
        single, sharded = (
            jax.jit(sharding.map_replicated(compute_gradients, mesh))(model, sources.images)
            for mesh in (sharding.make_mesh(1), sharding.make_mesh(2, 2))
        )
    for expected, actual in zip(*jax.device_get((single, sharded)), strict=True):
        error = optax.tree.norm(optax.tree.sub(actual, expected))
        assert error < 2e-3 * optax.tree.norm(expected)


@pytest.mark.parametrize(
    ("networks", "view_count", "device_count", "expected"),
    [
        ([IBRNet()], 5, 4, 4),
        ([IBRNet()], 4, 8, 4),
        ([IBRNet()], 10, 6, 6),
        ([MVSNeRF(planes=128)], 3, 12, 4),
        ([MVSNeRF(planes=48)], 3, 4, 2),
        ([MVSNeRF(planes=20)], 3, 4, 1),  # Every level of the U-Net must halve a shard.
        ([object()], 4, 4, 1),
        ([IBRNet(), object()], 4, 4, 4),
    ],
)
def test_choose_encoder_size(networks, view_count, device_count, expected):
    models = [nj.Model(network, None) for network in networks]
    assert choose_encoder_size(models, view_count, device_count) == expected


FOUR_DEVICE_ATTACK = """
import dataclasses, sys, jax, numpy as np, nerfool_jax as nj
from examples.own_model import Stereo, load
from nerfool_jax.runtime.profile import make_cpu_profile, use_profile

@dataclasses.dataclass(frozen=True)
class MeshRecordingStereo(Stereo):
    def render_rays(self, params, encoding, rays, key):
        mesh_sizes.add(jax.sharding.get_abstract_mesh().size)
        return super().render_rays(params, encoding, rays, key)

class SeparableStereo(MeshRecordingStereo):
    encodes_views_separately = True

scene, key, recipe = nj.load_scene(sys.argv[1], 1), jax.random.key(0), nj.Recipe(steps=3, rays=37)
mesh_sizes, sources, camera = set(), scene.views([1, 2, 3, 4, 5]), scene.camera(8)
expected = jax.jit(lambda: nj.run_attack(load(), sources, camera, key, recipe=recipe))()
for network in (MeshRecordingStereo(), SeparableStereo()):
    with use_profile(make_cpu_profile(2**40)):
        model = load().replace(network=network)
        result = nj.run_attack(model, sources, camera, key, recipe=recipe)
    np.testing.assert_allclose(result.losses, expected.losses, rtol=1e-2)
    np.testing.assert_array_equal(result.encoding.features, load().encode(result.sources).features)
print(*mesh_sizes)
"""


@pytest.mark.slow
def test_attack_on_five_sources_uses_four_devices_and_matches_one(planar_scene_directory):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", FOUR_DEVICE_ATTACK, planar_scene_directory]
    assert subprocess.check_output(command, env=environment).split() == [b"4"]


LONG_LOOP = """
import re, jax, jax.numpy as jnp, nerfool_jax as nj
from nerfool_jax.runtime.sharding import make_mesh, map_replicated

def run_loop(count):
    logits = jnp.zeros((8, 192, 192))
    return jax.lax.fori_loop(0, count, lambda _, x: x - x.max(1, keepdims=True), logits)

nj.configure()
from nerfool_jax.runtime.compilation import Program
run = Program(map_replicated(run_loop, make_mesh(jax.local_device_count())))
for count in (100, 10_000):
    run(count).block_until_ready()
    print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_sharded_loop_peak_memory_is_independent_of_step_count(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("XLA_FLAGS")
    short_peak_kb, long_peak_kb = map(
        int, subprocess.check_output([sys.executable, "-c", LONG_LOOP]).split()
    )
    assert long_peak_kb - short_peak_kb < 25_000
