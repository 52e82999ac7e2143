"""Reading checkpoints that training scripts wrapped in other dicts, modules or file formats."""

import functools
import json
import sys
import types

import chex
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import nerfool_jax as nj
from nerfool_jax.models.registry import MODELS
from tests.helpers.synthetic import FIXTURES, generate_state_dicts
from weights_convert import CheckpointError, from_torch, read_torch_file
from weights_convert.torch_writer import write_torch_file

LAYOUTS = {name: spec.layout for name, spec in MODELS.items()}
WEIGHT = np.ones((2, 2), np.float32)


@functools.cache
def generate_parts(name):
    """Returns the state dicts of a parity case, with every axis cut to 8 elements."""
    shapes = json.loads(np.load(FIXTURES / f"{name}.npz")["shapes"].item())
    return generate_state_dicts({
        key: {name: tuple(min(side, 8) for side in shape) for name, shape in part.items()}
        for key, part in shapes.items()
    })  # fmt: skip


def flatten_parts(parts, template="{key}.{name}"):
    return {
        template.format(key=key, name=name): tensor
        for key, part in parts.items()
        for name, tensor in part.items()
    }


def prefix_parts(parts, prefix):
    return {key: flatten_parts({key: part}, prefix + "{name}") for key, part in parts.items()}


@pytest.fixture
def convert_contents(tmp_path):
    def convert_contents(contents):
        write_torch_file(tmp_path / "weights.pth", contents)
        return from_torch(tmp_path / "weights.pth", LAYOUTS)

    return convert_contents


def assert_same_weights(actual, expected):
    assert (actual.model, actual.architecture) == (expected.model, expected.architecture)
    chex.assert_trees_all_equal(actual.params, expected.params)


@pytest.mark.parametrize("name", ["ibrnet", "gnt_fine", "mvsnerf", "mvsgaussian"])
@pytest.mark.slow
def test_from_torch_reads_wrapped_state_dicts(name, convert_contents, tmp_path):
    parts = generate_parts(name)
    expected = convert_contents(parts)
    for contents in (
        prefix_parts(parts, "_orig_mod."),
        prefix_parts(parts, "module._orig_mod."),
        {"model": prefix_parts(parts, "_orig_mod.module."), "epoch": 3},
        {"checkpoint": {"model_state_dict": flatten_parts(parts, "module.{key}._orig_mod.{name}")}},
        {"state_dict": flatten_parts(parts, "model.{key}.{name}") | {"model.lpips.weight": WEIGHT}},
        parts | {"rng_state": {"cpu": WEIGHT}, "ema": flatten_parts(parts) | {"a.weight": WEIGHT}},
    ):
        assert_same_weights(convert_contents(contents), expected)
    save_file(flatten_parts(parts), tmp_path / "model.safetensors")
    assert_same_weights(from_torch(tmp_path / "model.safetensors", LAYOUTS), expected)


def test_from_torch_reads_only_state_dict_under_any_key(convert_contents):
    parts = generate_parts("mvsgaussian")
    for contents in (parts["net"], {"model": parts["net"], "epoch": 3}):
        assert_same_weights(convert_contents(contents), convert_contents(parts))


def test_from_torch_ignores_mvsnerf_fine_network(convert_contents):
    parts = generate_parts("mvsnerf")
    fine = {name: tensor + 1 for name, tensor in parts["network_fn_state_dict"].items()}
    actual = convert_contents(parts | {"network_fine_state_dict": fine})
    assert_same_weights(actual, convert_contents(parts))


def test_from_torch_reads_lightning_hyperparameters(convert_contents, monkeypatch):
    module = types.ModuleType("pytorch_lightning")
    module.AttributeDict = type("AttributeDict", (dict,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    parts = generate_parts("mvsnerf")
    contents = {"state_dict": flatten_parts(parts), "hyper_parameters": module.AttributeDict(a=1)}
    assert_same_weights(convert_contents(contents), convert_contents(parts))


@pytest.mark.parametrize(
    ("wrap_parts", "message"),
    [
        (lambda parts: parts | {"volume": {"feat_volume": WEIGHT}}, "is a per-scene MVSNeRF"),
        (lambda _: {"state_dict": {"MVSNet.feature.toplayer.weight": WEIGHT}}, "omits the MLP"),
        (
            lambda parts: {"model": parts, "ema": parts},
            "2 sets of weights, under 'model' and 'ema'",
        ),
        (lambda parts: parts | {"refiner": {"0.weight": WEIGHT}}, "unexpected tensor 'refiner"),
        (lambda parts: parts | {"module": parts}, "twice"),
    ],
)
def test_load_model_explains_unusable_checkpoint(wrap_parts, message, tmp_path):
    write_torch_file(tmp_path / "weights.tar", wrap_parts(generate_parts("mvsnerf")))
    with pytest.raises(nj.UserError, match=message):
        nj.load_model(tmp_path / "weights.tar")


def test_read_torch_file_reads_bfloat16_safetensors_and_rejects_truncation(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"weight": np.array([[1.5, -2]], ml_dtypes.bfloat16)}, file)
    assert read_torch_file(file)[""]["weight"].tolist() == [[1.5, -2]]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="truncated"):
        read_torch_file(file)


def test_read_torch_file_limits_cyclic_dicts(tmp_path):
    contents = {}
    contents |= {str(index): contents for index in range(1000)}
    write_torch_file(tmp_path / "weights.pth", contents)
    with pytest.raises(CheckpointError, match="over 10,000 dicts"):
        read_torch_file(tmp_path / "weights.pth")
