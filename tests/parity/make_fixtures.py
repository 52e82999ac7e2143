"""Records the references' outputs for the parity tests. Requires PyTorch; the tests do not.

python -m tests.parity.make_fixtures CASE CHECKOUT
"""

import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks.reference import open_reference
from benchmarks.reference.mvsgaussian import MVSGaussianReference
from benchmarks.splatting import compute_reference_outputs, load_view
from nerfool_jax.models.mvsgaussian.network import MVSGaussian
from tests.helpers.synthetic import CASES, FIXTURES, write_case


def record_mvsgaussian(checkout):
    reference = MVSGaussianReference(checkout.resolve(), MVSGaussian.near_depth)
    shapes = {"net": {name: x.shape for name, x in reference.network.state_dict().items()}}
    with tempfile.TemporaryDirectory() as directory:
        config = write_case("mvsgaussian", Path(directory), shapes)
        reference.load_weights(Path(config.model.weights))
        reference.load_view(*jax.device_get(load_view(config)[1:]))
    outputs = compute_reference_outputs(reference)
    outputs["gradient"] /= np.abs(outputs["gradient"]).max()
    arrays = {
        n: x.astype(np.float16 if n == "gradient" else np.float32) for n, x in outputs.items()
    }
    np.savez_compressed(FIXTURES / "mvsgaussian.npz", shapes=json.dumps(shapes).encode(), **arrays)


def main(name, checkout):
    if name == "mvsgaussian":
        record_mvsgaussian(Path(checkout))
        return
    case = CASES[name]
    reference = open_reference(case.model, Path(checkout), *case.reference_flags)
    shapes = {
        part: {
            key: tensor.shape
            for key, tensor in module.state_dict().items()
            if key != "pos_encoding"
        }
        for part, module in reference.parts.items()
    }
    with tempfile.TemporaryDirectory() as directory:
        config = write_case(name, Path(directory), shapes)
        reference.load_weights(Path(config.model.weights))
        reference.load_view(config, target=8)
    outputs = reference.outputs(case.stride, gradient=True)
    gradient = outputs.pop("gradient")
    gradient_norm = np.linalg.norm(gradient)
    np.savez_compressed(
        FIXTURES / f"{name}.npz",
        shapes=json.dumps(shapes).encode(),
        gradient_direction=(gradient / gradient_norm).astype(np.float16),
        gradient_length=gradient_norm,
        **outputs,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
