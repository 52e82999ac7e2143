import json
import shutil

import chex
import numpy as np
import pytest
from PIL import Image

import nerfool_jax as nj
from nerfool_jax.builders.dataset import hash_training_data, make_data_loader
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.cli.main import main
from nerfool_jax.scenes import packing
from tests.helpers.commands import make_flags, run_expecting_error
from tests.helpers.disks import snapshot_directory
from tests.helpers.synthetic import FIXTURES, write_planar_scene
from tests.helpers.training_processes import CONFIG


def make_pack_argv(data, output_directory):
    flags = make_flags(f"train.data={data}")
    return ["pack", "--config", CONFIG, *flags, f"--output-dir={output_directory}"]


def open_loader(data, *settings):
    config = nj.load_config(CONFIG, make_flags(f"train.data={data}", *settings))
    inputs = load_inputs(config)
    return make_data_loader(config, inputs), hash_training_data(config, inputs)


@pytest.fixture
def packed_collection(tmp_path, planar_scene_directory):
    shutil.copytree(planar_scene_directory, tmp_path / "scenes" / "a")
    main(make_pack_argv(((str(tmp_path / "scenes"), 1, 1),), tmp_path / "packed"))
    return tmp_path / "packed" / "0-scenes"


@pytest.mark.slow
def test_packed_collections_give_the_same_examples_and_fingerprint(tmp_path, capsys):
    for name in ("a", "b", "too small"):
        write_planar_scene(tmp_path / "scenes" / name)
    for file in tmp_path.glob("scenes/b/images*/*"):
        Image.open(file).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(file)
    for file in tmp_path.glob("scenes/too small/images*/*"):
        Image.open(file).resize((24, 18)).save(file)
    data = (str(tmp_path / "scenes"), 2.0, 1.1), ("generated/1-2", 1.0, 16.0)
    main(make_pack_argv(data, tmp_path / "packed"))
    output = capsys.readouterr()
    packed_data = (f"{tmp_path}/packed/0-scenes", 2.0, 1.1), (f"{tmp_path}/packed/1-1-2", 1.0, 16.0)
    assert output.err.count("Skipping") == 1 and f"{tmp_path}/packed/1-1-2" in output.out

    loader, digests = open_loader(data, "scene.view_margins=(0.5,2)")
    expected = [loader.load_example(index) for index in range(30)]
    shutil.rmtree(tmp_path / "scenes")
    packed_loader, packed_digests = open_loader(packed_data, "scene.view_margins=(0.5,2)")
    chex.assert_trees_all_equal([packed_loader.load_example(i) for i in range(30)], expected)
    assert packed_digests == digests


def test_repacking_keeps_scenes_and_needs_overwrite_for_changes(
    packed_collection, tmp_path, monkeypatch, capsys
):
    argv = make_pack_argv(((str(tmp_path / "scenes"), 1, 1),), packed_collection.parent)
    before = snapshot_directory(packed_collection)
    with monkeypatch.context() as patch:
        patch.delattr(packing, "write_packed_scene")
        main(argv)
    file = next(tmp_path.glob("scenes/a/images*/*1.png"))
    Image.new("RGB", Image.open(file).size, "red").save(file)
    assert "--overwrite" in run_expecting_error(capsys, *argv)
    assert snapshot_directory(packed_collection) == before
    main([*argv, "--overwrite"])
    loader, _ = open_loader(((str(packed_collection), 1, 1),))
    assert (loader.collections[0].open_scene(0).images_uint8[1] == (255, 0, 0)).all()


@pytest.mark.parametrize("pattern", ["pack.json", "*/cameras.npz", "*/images.npy"])
def test_truncated_file_is_reported(packed_collection, pattern):
    (file,) = packed_collection.glob(pattern)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(nj.UserError, match=r"0-scenes.* is corrupt"):
        open_loader(((str(packed_collection), 1, 1),))


def test_other_factor_or_format_version_is_rejected(packed_collection):
    with pytest.raises(nj.UserError, match="factor 2, but it was packed at 1"):
        open_loader(((str(packed_collection), 1, 2),))
    (packed_collection / "pack.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(nj.UserError, match="Upgrade"):
        open_loader(((str(packed_collection), 1, 1),))


def test_version_1_pack_loads():
    index = packing.read_pack_index(FIXTURES / "pack_v1" / "pack.json")
    scene = packing.read_packed_scene(FIXTURES / "pack_v1", index.scenes[0])
    np.testing.assert_array_equal(scene.image(2), np.full((32, 32, 3), np.float32(2) / 255))
    np.testing.assert_array_equal(scene.cameras.position[:, 0], [0, 1, 2])
    assert (scene.test_views, scene.source_views, index.factor) == ((0,), (1, 2), 1)
