"""Runs user-supplied checkouts of the PyTorch code, as the parity oracle and the speed baseline.

A checkout's loaders, networks and renderers run unmodified; these drivers replace only its scripts.
The checkouts' module names collide, so use one model per process.
"""

import tempfile
import zipfile
from pathlib import Path

from benchmarks.reference.base import Reference
from benchmarks.reference.mvsnerf import MVSNeRFReference
from benchmarks.reference.nerfool import NeRFoolReference
from nerfool_jax.config import Config
from weights_convert import read_torch_file
from weights_convert.torch_writer import write_torch_file


def open_reference(model: str, checkout: Path, *flags: str) -> Reference:
    """Returns the driver of `model`, without trained weights.

    `checkout` is a clone of apchenstu/mvsnerf or GATECH-EIC/NeRFool. `flags` are NeRFool's options.
    """
    if model == "mvsnerf":
        return MVSNeRFReference(checkout.resolve())
    return NeRFoolReference(model, checkout.resolve(), *flags)


def load_reference(model: str, checkout: Path, config: Config) -> Reference:
    """Returns the driver of `model`, with the weights and the single target view of `config`."""
    reference = open_reference(model, checkout)
    file = Path(config.model.weights)
    with tempfile.TemporaryDirectory() as directory:
        # PyTorch loads its legacy format only with unsafe unpickling, so convert it.
        if not zipfile.is_zipfile(file):
            file, checkpoint = Path(directory, file.name), read_torch_file(file)
            write_torch_file(file, checkpoint)
        reference.load_weights(file)
    reference.load_view(config, *config.scene.targets)
    return reference
