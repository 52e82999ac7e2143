"""Converts PyTorch checkpoints to nested NumPy dicts and back, without PyTorch or JAX."""

from weights_convert.checkpoints import Weights, from_torch, to_torch
from weights_convert.layout import Layout
from weights_convert.torch_file import CheckpointError, read_torch_file

__all__ = ["CheckpointError", "Layout", "Weights", "from_torch", "read_torch_file", "to_torch"]
