"""The registry's entries, and the keys that stored runs and weights depend on."""

import dataclasses

import pytest

import nerfool_jax as nj
from nerfool_jax.models.registry import MODELS, PUBLISHED
from nerfool_jax.models.validation import build_network, list_options
from weights_convert import CheckpointError

# Recorded from version 0.4.0. Run fingerprints hash the class name and `repr(network.__dict__)`,
# so any change to a field's name, order or default prevents stored runs from resuming.
STORED_KEYS = {
    "ibrnet": (
        "IBRNet",
        "{'encoder_width': 64, 'coarse_features': 32, 'fine_features': 32, 'samples': 64, "
        "'fine_samples': 64, 'anti_alias': True, 'stored_positions': False, 'background': 0}",
    ),
    "gnt": (
        "GNT",
        "{'encoder_width': 64, 'coarse_features': 32, 'fine_features': 0, 'samples': 192, "
        "'fine_samples': 64, 'depth': 8, 'width': 64, 'dropout': 0.1}",
    ),
    "mvsnerf": (
        "MVSNeRF",
        "{'depth': 6, 'width': 128, 'samples': 128, 'planes': 128, 'pad': None}",
    ),
}


@pytest.mark.parametrize("name", STORED_KEYS)
def test_network_stored_keys_match_version_0_4_0(name):
    network = MODELS[name].network_class()
    assert (type(network).__name__, repr(network.__dict__)) == STORED_KEYS[name]
    assert dataclasses.asdict(network) == network.__dict__  # model.json stores `asdict`.


def test_published_names_combine_model_and_variant():
    assert {"ibrnet/released", "gnt/released", "gnt/fern", "mvsnerf/released"} <= PUBLISHED.keys()
    assert (PUBLISHED["mvsnerf/demo"] / "model.json").is_file()


@pytest.mark.parametrize("name", MODELS)
def test_layout_refers_only_to_network_fields(name):
    layout = MODELS[name].layout
    fields = {*layout.fixed_fields, *layout.flag_templates, *layout.training_only_fields}
    assert fields <= set(list_options(name))


@pytest.mark.parametrize(
    ("name", "options", "expected_flags"),
    [
        ("ibrnet", {"background": 1, "fine_samples": 8}, ["--N_importance 8", "--white_bkgd"]),
        ("gnt", {"samples": 16, "dropout": 0.0}, ["--N_samples 16"]),
        ("mvsnerf", {"pad": 0, "samples": 16, "width": 8}, ["--N_samples 16", "--pad 0"]),
    ],
)
def test_layout_formats_pytorch_flags(name, options, expected_flags):
    assert MODELS[name].layout.format_flags(options) == expected_flags


@pytest.mark.parametrize(
    ("name", "field", "value", "expected_range"),
    [
        ("gnt", "depth", 129, "an integer from 1 to 128"),
        ("gnt", "fine_features", -1, "an integer from 0 to 4096"),
        ("gnt", "dropout", 1.5, "a number from 0 to 1"),
        ("ibrnet", "samples", 2.5, "an integer from 1 to 4096"),
        ("mvsnerf", "planes", None, "an integer from 1 to 4096"),
    ],
)
def test_build_network_rejects_out_of_range_field(name, field, value, expected_range):
    with pytest.raises(
        CheckpointError, match=f"'{field}' is {value}, but must be {expected_range}"
    ):
        build_network(name, {field: value})


def test_new_model_lists_registered_names_for_unknown_name():
    with pytest.raises(nj.UserError, match="one of ibrnet, gnt, mvsnerf, mvsgaussian, not 'nerf'"):
        nj.new_model("nerf", None)
