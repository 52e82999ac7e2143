"""Fuzz tests: a mutated input file must give a valid result or a short `UserError`.

Set NERFOOL_FUZZ=20 to run 20 times as many mutations.
"""

import contextlib
import json
import os
import shutil
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.builders.attack_assets import load_attack_assets
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.models.registry import PUBLISHED
from nerfool_jax.runs.fingerprint import compute_fingerprint
from nerfool_jax.training.checkpoints import Checkpoints
from nerfool_jax.training.optimizer import ParameterFlattener
from tests.helpers import writers
from tests.helpers.commands import CUSTOM_MODEL_CONFIG, make_flags
from tests.helpers.mutations import iterate_mutations
from tests.helpers.synthetic import FIXTURES, write_case
from weights_convert.torch_file import CheckpointError, read_torch_file

MUTATION_MULTIPLIER = int(os.environ.get("NERFOOL_FUZZ", 1))

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def fuzz_file(file, count, load, directory):
    """Calls `load` on the unmodified `file`, then on `count` mutations of it.

    The control run must succeed. A mutated run may also raise a short `UserError` that names a
    path in `directory`.
    """
    load()
    with contextlib.closing(iterate_mutations(file, count * MUTATION_MULTIPLIER)) as mutations:
        for _ in mutations:
            try:
                load()
            except nj.UserError as error:
                message = str(error)
                assert str(directory) in message, message
                assert len(message.replace(str(directory), "")) < 400, message
                assert message.count("\n") < 3, message


def test_fuzz_file_fails_if_loader_rejects_valid_input(tmp_path):
    file = tmp_path / "cameras.txt"
    file.write_text("1 2 3")

    def reject_file():
        raise nj.UserError(f"{file} is damaged.")

    with pytest.raises(nj.UserError):
        fuzz_file(file, 1, reject_file, tmp_path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("llff", "poses_bounds.npy"),
        ("transforms", "transforms.json"),
        ("transforms", "points.ply"),
        ("blender", "transforms_test.json"),
        ("spaces", "models.json"),
        ("realestate", "../../cameras/scene.txt"),
        ("deepvoxels", "intrinsics.txt"),
        ("deepvoxels", "pose/000.txt"),
        ("scanned", "intrinsics/000.txt"),
        ("scanned", "pose/000.txt"),
        *(("colmap", f"sparse/0/{part}.bin") for part in ("cameras", "images", "points3D")),
        *(("colmap_text", f"sparse/0/{part}.txt") for part in ("cameras", "images", "points3D")),
    ],
)
@pytest.mark.slow
def test_load_scene_handles_mutated_camera_file(name, file, synthetic_capture, tmp_path):
    directory = tmp_path / "test" / "scene"
    views = slice(None if name in ("blender", "deepvoxels") else 4)
    capture = replace(synthetic_capture.select_views(views), points=synthetic_capture.points[::8])
    if name == "transforms":
        top_level_keys = {
            "k1": 0.01,
            "camera_model": "OPENCV",
            "test_filenames": ["images/000.png"],
        }
        writers.write_transforms(directory, capture, ply_file_path="points.ply", **top_level_keys)
        writers.save_points(directory / "points.ply", capture.points)
    else:
        writers.WRITERS[name](directory, capture)

    def load():
        scene = nj.load_scene(directory, factor=None)
        near, far = scene.cameras.depth_range.T
        assert all(np.isfinite(array).all() for array in jax.tree.leaves(scene.cameras))
        assert (scene.cameras.focal > 0).all() and (near > 0).all() and (near < far).all()
        assert scene.image(0).shape == (*scene.cameras.size, 3)
        scene.rank_sources(0)

    fuzz_file(directory / file, 36, load, tmp_path)


@pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])
def test_torch_reader_handles_mutated_file(name, tmp_path):
    file = shutil.copy(FIXTURES / name, tmp_path / name)
    np.testing.assert_array_equal(read_torch_file(file)["net"]["plain"].ravel(), np.arange(24))

    def load():
        # The fixtures contain tensors but no model, so `load_model` always raises.
        with pytest.raises(nj.UserError) as raised:
            nj.load_model(file)
        try:
            read_torch_file(file)
        except CheckpointError:
            raise raised.value from None

    fuzz_file(file, 200, load, tmp_path)


@pytest.mark.slow
def test_load_model_handles_mutated_torch_checkpoint(tmp_path):
    write_case("ibrnet_coarse_only", tmp_path)
    file = tmp_path / "weights.pth"
    model = nj.load_model(file)

    def load():
        params = nj.load_model(file).params
        chex.assert_trees_all_equal_shapes(params, model.params)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))

    fuzz_file(file, 12, load, tmp_path)


@pytest.mark.parametrize(("file", "count"), [("model.json", 12), ("params/_METADATA", 4)])
def test_load_model_handles_mutated_weights_directory(file, count, tmp_path):
    directory = shutil.copytree(PUBLISHED["mvsnerf/demo"], tmp_path / "weights")

    def load():
        sizes = vars(nj.load_model(directory).network).values()
        assert all(size is None or (isinstance(size, int) and 0 <= size < 10**4) for size in sizes)

    fuzz_file(directory / file, count, load, directory)


def test_checkpoints_handle_mutated_metadata(tmp_path):
    directory = shutil.copytree(FIXTURES / "checkpoints_v1", tmp_path / "checkpoints")
    flattener = ParameterFlattener({"encoder": {"kernel": np.zeros((2, 2))}, "gain": np.zeros(1)})

    def load():
        position, state = Checkpoints(directory, flattener).load_latest()
        assert all(type(n) is int and 0 <= n < 2**63 for n in vars(position).values())
        assert position.batch and state.adam.count.shape == () and state.adam.count >= 0

    fuzz_file(directory / "000000007" / "checkpoint.json", 24, load, directory)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """Returns a copy of the stored universal attack run, and a function that resumes it."""
    directory = shutil.copytree(FIXTURES / "universal_v1", tmp_path_factory.mktemp("runs") / "run")
    scene = "scene.path=generated/0", "scene.factor=18", "scene.targets=7", "scene.num_sources=2"
    attack = "attack.steps=2", "attack.scope=universal"
    config = nj.load_config(
        CUSTOM_MODEL_CONFIG, make_flags(*scene, *attack, f"output_dir={directory}")
    )
    inputs = load_inputs(config)
    # Patch the scene hash: the procedural scene's low-order bits may differ across hardware.
    stored = json.loads((directory / "config.json").read_text())
    fingerprint = compute_fingerprint(
        config, inputs, load_attack_assets(config, inputs).get_contents()
    )
    stored["identity"]["scene"]["contents"] = fingerprint["scene"]["contents"]
    (directory / "config.json").write_text(json.dumps(stored))
    return directory, lambda: nj.run_job("attack", config, inputs=inputs)


@pytest.mark.slow
def test_attack_resumes_universal_run_of_format_version_1(finished_run):
    stored = json.loads((FIXTURES / "universal_v1" / "metrics.json").read_text())
    _, resume_run = finished_run
    assert {"format_version": 1} | resume_run().metrics == stored


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", ["config.json", "sources.json", "views/007/view.json", "views/007/clean.npz"]
)
def test_attack_resume_handles_mutated_result_file(file, finished_run):
    directory, resume_run = finished_run
    fuzz_file(directory / file, 12, resume_run, directory)
