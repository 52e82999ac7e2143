"""Loading, saving and exporting models."""

import json
import subprocess
import sys

import chex
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.models.ibrnet.ray_transformer import compute_position_table
from tests.helpers import toy_trainable_model
from tests.helpers.synthetic import write_case
from weights_convert import read_torch_file
from weights_convert.torch_writer import write_torch_file


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ibrnet")
    write_case("ibrnet", directory)
    return directory / "weights.pth"


@pytest.mark.parametrize(
    "name", ["ibrnet", "ibrnet_coarse_only", "gnt_depth4", "gnt_fine", "mvsnerf"]
)
@pytest.mark.slow
def test_export_model_round_trip_preserves_tensors(name, tmp_path):
    write_case(name, tmp_path)
    nj.export_model(nj.load_model(tmp_path / "weights.pth"), tmp_path / "exported.pth")
    original, exported = (
        read_torch_file(tmp_path / file) for file in ("weights.pth", "exported.pth")
    )
    chex.assert_trees_all_equal(original, exported, strict=True)


@pytest.mark.slow
def test_load_model_reads_data_parallel_prefixes_and_position_tables(checkpoint, tmp_path):
    state_dicts = read_torch_file(checkpoint)
    for checkpoint_key, samples in (("net_coarse", 32), ("net_fine", 48)):
        state_dicts[checkpoint_key]["pos_encoding"] = np.asarray(
            compute_position_table(samples, 16)
        )[None]
    prefixed = {
        checkpoint_key: {f"module.{k}": v for k, v in state.items()}
        for checkpoint_key, state in state_dicts.items()
    }
    write_torch_file(tmp_path / "parallel.pth", prefixed)
    model = nj.load_model(tmp_path / "parallel.pth")
    assert (model.network.samples, model.network.fine_samples) == (32, 16)
    nj.export_model(model, tmp_path / "exported.pth")
    exported = read_torch_file(tmp_path / "exported.pth")
    del exported["nerfool_jax"]
    chex.assert_trees_all_equal(exported, state_dicts)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("surprise.weight", np.zeros(3), "unexpected tensor 'net_fine.surprise.weight'"),
        ("rgb_fc.0.extra", np.zeros(3), "blend0/extra is .* should be absent"),
        ("rgb_fc.0.bias", None, "blend0/bias is missing"),
        ("rgb_fc.0.bias", np.zeros(5), r"is \(5,\), but should be \(16,\)"),
        ("rgb_fc.0.bias", np.full(16, np.nan), "non-finite"),
    ],
)
def test_load_model_rejects_invalid_tensors(checkpoint, tmp_path, name, tensor, message):
    state_dicts = read_torch_file(checkpoint)
    state_dicts["net_fine"] = {
        k: v for k, v in (state_dicts["net_fine"] | {name: tensor}).items() if v is not None
    }
    write_torch_file(tmp_path / "invalid.pth", state_dicts)
    with pytest.raises(nj.UserError, match=message):
        nj.load_model(tmp_path / "invalid.pth")


@pytest.mark.slow
def test_weights_convert_command_round_trips_without_pytorch_and_never_overwrites(
    checkpoint, tmp_path
):
    def convert(*paths):
        code = "import sys, runpy; sys.modules['torch'] = None; "
        code += "runpy.run_module('weights_convert', run_name='__main__')"
        return subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)

    assert convert(checkpoint, tmp_path / "saved").returncode == 0
    assert convert(tmp_path / "saved", tmp_path / "exported.pth").returncode == 0
    exported, original = read_torch_file(tmp_path / "exported.pth"), read_torch_file(checkpoint)
    chex.assert_trees_all_equal(exported, original)
    repeated = convert(checkpoint, tmp_path / "exported.pth")
    assert repeated.returncode == 2 and "already exists" in repeated.stderr


def test_load_model_rejects_newer_or_corrupt_directory(checkpoint, tmp_path):
    nj.save_model(nj.load_model(checkpoint), tmp_path)
    metadata = json.loads((tmp_path / "model.json").read_text())
    assert metadata["format_version"] == 1
    files = (file for file in tmp_path.rglob("*") if file.is_file())
    assert not [file for file in files if bytes(tmp_path) in file.read_bytes()]
    (tmp_path / "params").rename(tmp_path / "renamed")
    with pytest.raises(nj.UserError, match="incomplete or damaged"):
        nj.load_model(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(metadata | {"format_version": 2}))
    with pytest.raises(nj.UserError, match="format version 2"):
        nj.load_model(tmp_path)


def test_save_model_accepts_brackets_in_path(tmp_path):
    nj.save_model(toy_trainable_model.load(), tmp_path / "[red]" / "weights")
    np.testing.assert_allclose(nj.load_params(tmp_path / "[red]" / "weights")["gain"], 0.7)


@pytest.mark.parametrize("option", [{"depth": 10**9}, {"samples": 0}, {"pad": "wide"}])
def test_load_model_rejects_out_of_range_option(option):
    with pytest.raises(nj.UserError, match=f"no valid mvsnerf: '{min(option)}' is"):
        nj.load_model("mvsnerf/demo", **option)
