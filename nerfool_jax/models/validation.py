"""Validates a built-in model's architecture and parameters, and builds the model from them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nerfool_jax import ops
from nerfool_jax.models.field_ranges import get_field_range
from nerfool_jax.models.protocol import Model
from nerfool_jax.models.registry import MODELS
from weights_convert import CheckpointError, Weights


def list_options(model_name: str) -> list[str]:
    """Returns the field names of the network that is registered as `model_name`."""
    return [field.name for field in dataclasses.fields(MODELS[model_name].network_class)]


def build_network(model_name: str, architecture: Mapping[str, Any]) -> Any:
    """Returns the network `model_name` with the field values in `architecture`.

    Raises:
        CheckpointError: If a field is unknown or out of range, or the network cannot be traced.
    """
    network_class = MODELS[model_name].network_class
    for field in dataclasses.fields(network_class):
        value, valid_range = architecture.get(field.name, field.default), get_field_range(field)
        if value is not field.default and not valid_range.contains(value):
            raise CheckpointError(
                f"describes no valid {model_name}: {field.name!r} is {value!r:.40}, "
                f"but must be {valid_range}"
            )
    try:
        network = network_class(**architecture)
        _compute_parameter_shapes(network)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"describes no valid {model_name}: {architecture!s:.200}") from error
    return network


def build_model(weights: Weights) -> Model:
    """Returns the model that `weights` describes, with float32 parameters on the default device.

    Raises:
        CheckpointError: If a parameter is missing, unexpected, misshapen or non-finite. Neither
            the PyTorch reader nor the Orbax reader checks this.
    """
    network = build_network(weights.model, weights.architecture)
    expected = _compute_parameter_shapes(network)
    actual = {name: np.shape(leaf) for name, leaf in _flatten_params(weights.params).items()}
    for name in sorted(expected.keys() | actual.keys()):
        if actual.get(name) != expected.get(name):
            raise CheckpointError(
                f"does not match the {weights.model} architecture: parameter {name:.100} is "
                f"{actual.get(name, 'missing')}, but should be {expected.get(name, 'absent')}"
            )
    params = jax.tree.map(lambda leaf: np.array(leaf, np.float32, order="C"), weights.params)
    for name, leaf in _flatten_params(params).items():
        if not np.isfinite(leaf).all():
            raise CheckpointError(f"has non-finite values in {name}; use an earlier checkpoint")
    return Model(network, jax.device_put(params))


def _flatten_params(params: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


@functools.cache
def _compute_parameter_shapes(network: Any) -> dict[str, tuple[int, ...]]:
    with ops.use_ops("xla"):
        params = jax.eval_shape(lambda: network.init(jax.random.key(0)))
    return {name: leaf.shape for name, leaf in _flatten_params(params).items()}
