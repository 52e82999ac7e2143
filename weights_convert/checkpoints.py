"""Converts a PyTorch checkpoint to a model name, an architecture and parameters, and back."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from weights_convert.containers import extract_model_tensors, flatten_state_dicts
from weights_convert.layout import Architecture, Layout
from weights_convert.torch_file import CheckpointError, read_torch_file
from weights_convert.torch_writer import write_torch_file

ATTACHMENTS_KEY = "nerfool_jax"


class Weights(NamedTuple):
    """A model's stored state, independent of the file format.

    Attributes:
        model: The model's registered name.
        architecture: The field values of its network class.
        params: Nested dicts of NumPy arrays, in Flax's axis order.
        attachments: Metadata files by name, stored under a key that the PyTorch loaders ignore.
    """

    model: str
    architecture: Architecture
    params: dict[str, Any]
    attachments: Mapping[str, bytes] = MappingProxyType({})


def from_torch(path: Path, layouts: Mapping[str, Layout]) -> Weights:
    """Reads the checkpoint at `path` with the first of `layouts` (by model name) that matches.

    Raises:
        CheckpointError: If the file is corrupt or matches no layout.
    """
    all_tensors, attachments = flatten_state_dicts(read_torch_file(path)), {}
    for name, data in all_tensors.items():
        if file_name := f".{name}".partition(f".{ATTACHMENTS_KEY}.")[2]:
            attachments[file_name] = data.tobytes()
    for model_name, layout in layouts.items():
        if tensors := extract_model_tensors(all_tensors, layout):
            try:
                architecture = layout.infer_architecture(tensors)
            except (LookupError, TypeError) as error:
                raise CheckpointError(
                    f"is an incomplete {model_name} checkpoint ({error})"
                ) from error
            params = layout.to_params(tensors, architecture)
            return Weights(model_name, architecture, params, attachments)
    raise CheckpointError(f"contains no weights of a known model ({', '.join(layouts)})")


def to_torch(weights: Weights, layout: Layout, path: Path) -> None:
    """Writes `weights` to `path` as a checkpoint for the PyTorch repository of `layout`.

    Raises:
        CheckpointError: If the PyTorch code cannot build the architecture.
    """
    for name, fixed_value in layout.fixed_fields.items():
        if (value := weights.architecture.get(name, fixed_value)) != fixed_value:
            raise CheckpointError(
                f"has {name} {value}, but the PyTorch code only has {fixed_value}; "
                "save it to a directory instead"
            )
    state_dicts = layout.to_state_dicts(weights.params, weights.architecture)
    contents = state_dicts | layout.make_extra_entries(state_dicts)
    if weights.attachments:
        files = weights.attachments.items()
        contents[ATTACHMENTS_KEY] = {name: np.frombuffer(data, np.uint8) for name, data in files}
    write_torch_file(path, contents)
