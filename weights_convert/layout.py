"""Maps layer names and axis orders between PyTorch state dicts and Flax parameters."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weights_convert.torch_file import CheckpointError

Tensors = dict[str, np.ndarray]  # Keyed by full name: "feature_net.layer1.0.conv1.weight".
Architecture = dict[str, Any]  # The fields of the network's class.


@dataclass(frozen=True)
class Layout:
    """Describes one model's PyTorch checkpoints and their mapping to its Flax parameters.

    Attributes:
        signature_tensor: The name of a tensor that only this model's checkpoints contain.
        state_dict_keys: The keys under which the PyTorch code stores the state dicts.
        infer_architecture: Returns the network fields that the tensors determine.
        map_layer_names: Returns the Flax parameter path of each PyTorch layer name.
        make_extra_entries: Returns the entries that the PyTorch loader requires in addition to
            the given state dicts.
        fixed_fields: The network fields that the PyTorch code hard-codes, with their values.
        flag_templates: The network fields that the PyTorch code reads from its command line,
            with a format string for each flag.
        training_only_fields: Other network fields that the tensors do not determine.
        unused_keys: The keys of state dicts that the PyTorch code saves but never renders with.
        unsupported_tensors: Tensor names that identify another kind of checkpoint of the same
            repository, with a `CheckpointError` message for each.
    """

    signature_tensor: str
    state_dict_keys: tuple[str, ...]
    infer_architecture: Callable[[Tensors], Architecture]
    map_layer_names: Callable[[Architecture], dict[str, str]]
    make_extra_entries: Callable[[dict[str, Tensors]], dict[str, Any]]
    fixed_fields: Mapping[str, int]
    flag_templates: Mapping[str, str]
    training_only_fields: frozenset[str] = frozenset()
    unused_keys: tuple[str, ...] = ()
    unsupported_tensors: Mapping[str, str] = field(default_factory=dict)

    def format_flags(self, overrides: Architecture) -> list[str]:
        """Returns the PyTorch code's command-line flags for the non-default fields `overrides`."""
        templates = self.flag_templates.items()
        return [flag.format(overrides[name]) for name, flag in templates if name in overrides]

    def to_params(self, tensors: Tensors, architecture: Architecture) -> dict[str, Any]:
        """Returns nested Flax parameters as views of `tensors`. Rejects unexpected tensors."""
        layer_names = self.map_layer_names(architecture)
        params: dict[str, Any] = {}
        for name, tensor in tensors.items():
            layer, _, leaf = name.rpartition(".")
            if name in layer_names:  # A parameter that belongs to no layer.
                path = layer_names[name]
            elif layer not in layer_names:
                raise CheckpointError(f"has the unexpected tensor {name[:80]!r}")
            elif leaf == "weight" and tensor.ndim > 1:
                # (outputs, inputs, *window) -> (*window, inputs, outputs)
                path, tensor = f"{layer_names[layer]}/kernel", np.moveaxis(tensor, (0, 1), (-1, -2))
            else:
                path = f"{layer_names[layer]}/{'scale' if leaf == 'weight' else leaf}"
            _set_leaf(params, path.split("/"), tensor)
        return params

    def to_state_dicts(
        self, params: dict[str, Any], architecture: Architecture
    ) -> dict[str, Tensors]:
        """Returns the state dicts by checkpoint key. This is the inverse of `to_params`."""
        layer_names = {
            flax_name: torch_name
            for torch_name, flax_name in self.map_layer_names(architecture).items()
        }
        state_dicts: dict[str, Tensors] = {}
        for path, tensor in _iterate_leaves(params):
            layer, _, leaf = path.rpartition("/")
            if leaf == "kernel":
                tensor = np.moveaxis(tensor, (-1, -2), (0, 1))
            elif leaf == "num_batches_tracked":
                tensor = tensor.astype(np.int64)
            name = (
                layer_names.get(path)
                or f"{layer_names[layer]}.{'weight' if leaf in ('kernel', 'scale') else leaf}"
            )
            state_dict_key, _, key = name.partition(".")
            state_dicts.setdefault(state_dict_key, {})[key] = tensor
        return state_dicts


def prefix_layer_names(
    torch_prefix: str, flax_prefix: str, layer_names: dict[str, str]
) -> dict[str, str]:
    """Prefixes a submodule's `layer_names` with its PyTorch name and its Flax path."""
    return {
        f"{torch_prefix}.{torch_name}": f"{flax_prefix}/{flax_name}"
        for torch_name, flax_name in layer_names.items()
    }


def _iterate_leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _iterate_leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, np.asarray(value)


def _set_leaf(tree: dict[str, Any], path: list[str], leaf: np.ndarray) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
        if not isinstance(tree, dict):
            raise CheckpointError(f"has a tensor instead of the layer {key}")
    tree[path[-1]] = leaf
