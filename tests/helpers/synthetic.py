"""Seeded scenes and weights, which give the tests and the PyTorch references identical inputs."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import imageio.v3 as iio
import numpy as np
from safetensors.numpy import save_file
from scipy.spatial.transform import Rotation

import nerfool_jax as nj
from nerfool_jax.metrics.lpips import STAGES
from weights_convert.torch_writer import write_torch_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
PLANE_DEPTH = 4.0
SMALL_MODEL_OPTIONS = {
    "ibrnet": {"encoder_width": 4, "samples": 16, "fine_samples": 8},
    "gnt": {"encoder_width": 4, "samples": 16, "depth": 1, "width": 16},
    "mvsnerf": {"samples": 16, "width": 16, "planes": 8, "pad": 0},
}


def write_planar_scene(directory, size=(36, 48), views=10, factor=1):
    """Writes an LLFF scene of a textured plane at z = WALL_DEPTH, and returns `directory`.

    The `views` cameras are near the origin. `size` is the images' (height, width) in pixels, and
    `factor` is their LLFF downsampling factor.
    """
    rng = np.random.default_rng(0)
    height, width = size
    image_directory = directory / ("images" if factor == 1 else f"images_{factor}")
    image_directory.mkdir(parents=True)
    frequencies, phases = rng.normal(0, 4, (2, 12)), rng.uniform(0, 7, 12)
    y, x = np.mgrid[:height, :width]
    camera_directions = np.stack(
        [x / width - 0.5, (y - height / 2) / width, np.ones(size)], axis=-1
    )
    rows = []
    for view in range(views):
        axes = Rotation.from_rotvec(rng.normal(0, 0.03, 3)).as_matrix()
        position = rng.uniform(-0.5, 0.5, 3) * [1, 1, 0.2]
        directions = camera_directions @ axes.T
        intersections = position + directions * (PLANE_DEPTH - position[2]) / directions[..., 2:]
        color = 0.5 + 0.6 * np.sin(intersections[..., :2] @ frequencies + phases).reshape(
            *size, 3, 4
        ).mean(-1)
        iio.imwrite(
            image_directory / f"{view:03d}.png", np.round(255 * color.clip(0, 1)).astype(np.uint8)
        )
        right, down, forward = axes.T
        intrinsics = factor * np.array([height, width, width])
        matrix = np.column_stack([down, right, -forward, position, intrinsics])
        rows.append([*matrix.ravel(), rng.uniform(2, 2.5), rng.uniform(6, 7)])
    np.save(directory / "poses_bounds.npy", rows)
    return directory


def generate_state_dicts(shapes):
    """Returns random state dicts, including norms and biases, for {key: {name: shape}}."""
    return {
        key: {
            name: _generate_tensor(f"{key}.{name}", shape) for name, shape in tensor_shapes.items()
        }
        for key, tensor_shapes in shapes.items()
    }


def _generate_tensor(name, shape):
    noise = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if name.endswith("num_batches_tracked"):
        return np.array(7)
    if name.endswith(("out_geometry_fc.2.bias", "alpha_linear.bias")):
        values = np.full(shape, 0.1)  # Nonzero density, but no sample is opaque.
    elif name.endswith(("out_geometry_fc.2.weight", "alpha_linear.weight")):
        values = 0.05 * noise
    elif name.endswith("running_var"):
        values = 1 + 0.3 * noise
    elif len(shape) > 1:
        values = noise * np.sqrt(3 / np.prod(shape[1:]))
    elif name.endswith("weight"):
        values = np.where(noise < -0.8, -1, 1 + 0.3 * noise)
    else:
        values = 0.3 * noise
    return np.asarray(values, np.float32)


def write_lpips_weights(directory):
    """Writes seeded LPIPS weights in the published formats. Returns both files' paths."""
    widths, shapes, input_width = (64, 128, 256, 512, 512), {}, 3
    for layer_indices, width in zip(STAGES, widths, strict=True):
        for index in layer_indices:
            shapes |= {f"{index}.weight": (width, input_width, 3, 3), f"{index}.bias": (width,)}
            input_width = width
    vgg, linear = directory / "vgg16.safetensors", directory / "linear" / "v0.1" / "vgg.pth"
    linear.parent.mkdir(parents=True)
    save_file(
        {f"features.{n}": 1.5 * _generate_tensor(n, shape) for n, shape in shapes.items()}, vgg
    )
    scales = {
        f"lin{i}.model.1.weight": _generate_tensor("", (1, n, 1, 1)) for i, n in enumerate(widths)
    }
    write_torch_file(linear, {name: 20 * np.abs(scale) for name, scale in scales.items()})
    return vgg, linear


@dataclass(frozen=True)
class ParityCase:
    """A model and scene for which fixtures/ contains the reference's outputs on view 8."""

    model: str
    size: tuple[int, int]
    source_count: int
    stride: int
    reference_flags: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    def make_config(self, scene, weights):
        flags = [f"scene.path={scene}", f"scene.num_sources={self.source_count}", "scene.targets=8"]
        flags += ["scene.factor=1", f"scene.size={self.size}", f"model.weights={weights}"]
        return nj.load_config(
            f"llff_{self.model}", [f"--config.{flag}" for flag in (*flags, *self.options)]
        )


CASES = {
    "ibrnet": ParityCase("ibrnet", (37, 45), source_count=3, stride=3),
    "ibrnet_ten_sources": ParityCase("ibrnet", (35, 33), source_count=10, stride=5),
    "ibrnet_coarse_only": ParityCase(
        "ibrnet", (32, 48), 4, 5, ("--coarse_only", "--N_importance=0", "--anti_alias_pooling=0")
    ),
    "gnt_depth8": ParityCase("gnt", (37, 45), source_count=3, stride=7),
    "gnt_depth4": ParityCase("gnt", (37, 45), 3, 7, ("--trans_depth=4",)),
    "gnt_fine": ParityCase(
        "gnt", (37, 45), 3, 7,
        ("--trans_depth=1", "--netwidth=32", "--N_samples=32", "--N_importance=64"),
        ("model.samples=32",),
    ),
    "mvsnerf": ParityCase("mvsnerf", (32, 64), source_count=3, stride=3, options=("model.pad=4",)),
    "mvsgaussian": ParityCase("mvsgaussian", (32, 64), source_count=3, stride=1),
}  # fmt: skip


def write_case(name, directory, shapes=None):
    """Writes the scene and checkpoint of `CASES[name]`, and returns a config that uses them."""
    shapes = shapes or json.loads(np.load(FIXTURES / f"{name}.npz")["shapes"].item())
    write_torch_file(directory / "weights.pth", generate_state_dicts(shapes))
    scene = write_planar_scene(directory / "wall", CASES[name].size, views=14)
    return CASES[name].make_config(scene, directory / "weights.pth")
