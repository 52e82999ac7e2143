"""Reading and writing PyTorch's file formats without PyTorch."""

import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

import nerfool_jax as nj
from tests.helpers.synthetic import FIXTURES
from weights_convert import CheckpointError, read_torch_file
from weights_convert.torch_file import LEGACY_MAGIC
from weights_convert.torch_writer import write_torch_file


@pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])
def test_read_torch_file_reads_pytorch_output(name):
    base = np.arange(24.0).reshape(4, 6)
    expected = {
        "plain": base, "transposed": base.T, "window": base[1:3, 2::2], "half": base, "brain": base,
        "count": 7, "parameter": base + 1, "empty": np.zeros((0, 3)),
    }  # fmt: skip
    ((checkpoint_key, tensors),) = read_torch_file(FIXTURES / name).items()
    assert checkpoint_key == "net" and tensors.keys() == expected.keys()
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.astype(float), expected[key])


@pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])
def test_corrupt_torch_file_raises_only_expected_errors(name, tmp_path):
    original, rng, file = (FIXTURES / name).read_bytes(), np.random.default_rng(0), tmp_path / name
    for length in rng.integers(0, len(original), 40):
        file.write_bytes(original[:length])
        with pytest.raises(CheckpointError):
            read_torch_file(file)
    for _ in range(300):
        data = np.frombuffer(original, np.uint8).copy()
        data[rng.integers(0, len(data), 2)] = rng.integers(0, 256, 2)
        file.write_bytes(data.tobytes())
        with pytest.raises(nj.UserError):  # Even the intact file contains no model.
            nj.load_model(file)


@pytest.mark.parametrize("container", ["bare", "legacy", "zip"])
def test_malicious_checkpoint_executes_no_code(container, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    payload, file = pickle.dumps({"net_coarse": Payload()}, 2), tmp_path / "malicious.pth"
    if container == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("archive/data.pkl", payload)
    else:
        headers = (LEGACY_MAGIC, 1001, {}) if container == "legacy" else ()
        file.write_bytes(b"".join(pickle.dumps(header, 2) for header in headers) + payload)
    with pytest.raises(nj.UserError, match=r"disallowed global '\w+\.mkdir'"):
        nj.load_model(file)
    assert not (tmp_path / "ran").exists()


def test_read_torch_file_rejects_out_of_bounds_tensor(tmp_path):
    file = tmp_path / "weights.pth"
    write_torch_file(file, {"net": {"x": np.zeros(77, np.float32)}})
    members = read_zip_members(file)
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(b"K\x01\x85", b"K\x7f\x85"))  # Stride 1 -> 127.
    with pytest.raises(CheckpointError, match="damaged") as exception_info:
        read_torch_file(file)
    assert "larger than its buffer" in str(exception_info.value.__cause__)


def read_zip_members(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_write_torch_file_matches_pytorch_zip_format(tmp_path):
    """By default, `torch.load` rejects the legacy format."""
    write_torch_file(tmp_path / "actual.pth", {"net": {"plain": np.arange(24, dtype=np.float32)}})
    actual, expected = (
        {name.partition("/")[2]: data for name, data in read_zip_members(file).items()}
        for file in (tmp_path / "actual.pth", FIXTURES / "zip.pth")
    )
    assert actual.keys() == {"data.pkl", "version", "byteorder", "data/0"}
    assert all(actual[name] == expected[name] for name in ("version", "byteorder", "data/0"))


def test_read_torch_file_reads_tensor_attributes_and_negation_bit():
    tensors = read_torch_file(FIXTURES / "unusual.pth")["net"]
    values = {name: tensor.tolist() for name, tensor in tensors.items()}
    assert values == {"noted": [1, 2], "parameter": [3, 4], "negated": [-5, -6]}


def test_read_torch_file_does_not_allocate_corrupt_length(tmp_path):
    file = tmp_path / "weights.pth"
    file.write_bytes(b"\x80\x05" + pickle.BYTEARRAY8 + (2**28).to_bytes(8, "little"))
    tracemalloc.start()
    with pytest.raises(CheckpointError, match="damaged"):
        read_torch_file(file)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**24
