"""The `reconstruct` command, from unposed images to a scene."""

import json
import shlex
import signal
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import nerfool_jax as nj
from nerfool_jax.cli.display import ProgressBars
from nerfool_jax.cli.main import main
from nerfool_jax.reconstruction import unposed_images
from tests.helpers.captures import (
    FOCAL,
    generate_texture,
    measure_pose_errors,
    render_corner,
    write_video,
)
from tests.helpers.commands import run_expecting_error

needs_pycolmap = pytest.mark.skipif(not find_spec("pycolmap"), reason="requires pycolmap")


def write_images(directory, images, name="{}.png"):
    directory.mkdir(exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(np.asarray(image)).save(directory / name.format(index))
    return directory


def read_files(directory):
    return {
        str(f.relative_to(directory)): f.read_bytes() for f in directory.rglob("*") if f.is_file()
    }


def run_reconstruct(input_path, output_directory):
    main(["reconstruct", str(input_path), "--output-dir", str(output_directory)])
    return json.loads((output_directory / "reconstruction.json").read_text())


@needs_pycolmap
@pytest.mark.slow
def test_reconstruct_recovers_cameras_and_accounts_for_every_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(unposed_images, "WORKING_SIDE", 384)
    images, poses = render_corner(0, 5)
    images = [image.resize((768, 576), Image.Resampling.BICUBIC) for image in images]
    photos = write_images(tmp_path / "photos", images, "é {}.jpg")
    write_images(photos / "other", [generate_texture(1)], "unrelated.png")
    write_images(photos, [images[0].resize((64, 48))], "thumbnail.png")
    (photos / "truncated.jpg").write_bytes((photos / "é 0.jpg").read_bytes()[:2000])
    originals, output = read_files(photos), tmp_path / "my scene"
    record = run_reconstruct(photos, output)
    assert read_files(photos) == originals
    assert read_files(output / "images") == {n: d for n, d in originals.items() if n[0] == "é"}
    assert list(record["unregistered"]) == ["other/unrelated.png"]
    assert set(record["skipped"]) == {"thumbnail.png", "truncated.jpg"}
    assert record["format_version"] == 1 and record["reprojection_error"] < 1.5
    scene = nj.load_scene(output, 1)
    angles, distances = measure_pose_errors(scene.cameras.camera_to_world, poses)
    assert angles.max() < 0.5 and distances.max() < 0.02
    np.testing.assert_allclose(scene.cameras.focal, 3 * FOCAL, rtol=0.05)
    text = capsys.readouterr().out
    assert "5 of 6 photographs" in text and "unrelated.png" in text
    *_, config_name, flag = shlex.split(text.splitlines()[-1])
    assert nj.load_config(config_name, [flag]).scene.path == str(output)
    run_reconstruct(photos, tmp_path / "repeated")
    assert read_files(tmp_path / "repeated") == read_files(output)


@needs_pycolmap
@pytest.mark.extended
def test_reconstruct_keeps_largest_group_of_video(tmp_path):
    images = [*render_corner(1, 4)[0], *render_corner(0, 6)[0]]
    video = write_video(tmp_path / "video.mp4", [np.asarray(i.convert("RGB")) for i in images])
    record = run_reconstruct(video, tmp_path / "scene")
    assert list(record["registered"].values()) == [f"0.{index}00 s" for index in range(4, 10)]
    assert ["separate group of 4" in text for text in record["unregistered"].values()] == [True] * 4


@needs_pycolmap
@pytest.mark.slow
def test_reconstruct_failure_leaves_output_directory_empty(tmp_path, capsys):
    images = [generate_texture(seed, (64, 64)) for seed in range(3)] + [np.zeros((64, 64), "u1")]
    with pytest.raises(SystemExit, match="2"):
        run_reconstruct(write_images(tmp_path / "photos", images), tmp_path / "scene")
    assert "only 0 of 4 images could be registered" in capsys.readouterr().err
    (tmp_path / "video.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match="2"):
        run_reconstruct(tmp_path / "video.mp4", tmp_path / "scene")
    assert "video.mp4 cannot be read as a video" in capsys.readouterr().err
    assert not list((tmp_path / "scene").iterdir())


@needs_pycolmap
def test_reconstruct_sigterm_leaves_output_directory_empty(tmp_path, capsys, monkeypatch):
    def report_task(_, name, *counts):
        if name == "Extracting features":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(ProgressBars, "task", report_task)
    images = [generate_texture(seed, (64, 64)) for seed in range(4)]
    with pytest.raises(SystemExit, match="130"):
        run_reconstruct(write_images(tmp_path / "photos", images), tmp_path / "scene")
    assert "No scene was written" in capsys.readouterr().err
    assert not list((tmp_path / "scene").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos --output-dir photos", "photos is not empty"),
        ("photos --output-dir photos/notes.txt", "notes.txt is not empty"),
        ("missing --output-dir scene", "missing does not exist"),
        ("photos --output-dir scene", "photos has no photographs"),
        ("photos --output-dir scene --max-frames 9", "photos is a directory"),
        ("a.mp4 --output-dir scene --max-frames 0", "from 4 to 1000, not 0"),
        ("photos --output-dir scene --seed -1", "--seed must be"),
        ("photos --output-dir scene --config.seed=1", "unrecognized arguments: --config.seed=1"),
    ],
)
def test_reconstruct_rejects_invalid_arguments(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "notes.txt").write_text("notes")
    assert message in run_expecting_error(capsys, "reconstruct", *arguments.split())
    assert read_files(tmp_path) == {"photos/notes.txt": b"notes"}


@pytest.mark.slow
def test_reconstruct_help_imports_neither_jax_nor_pycolmap():
    code = "import sys, runpy; sys.modules.update(jax=None, pycolmap=None); "
    code += "runpy.run_module('nerfool_jax.reconstruct', run_name='__main__')"
    assert b"--max-frames" in subprocess.check_output([sys.executable, "-c", code, "--help"])


@needs_pycolmap
@pytest.mark.extended
def test_reconstruct_matches_published_poses(real_data_directory, tmp_path):
    capture = real_data_directory / "scenes" / "captures" / "colmap_flower"
    run_reconstruct(capture / "images", tmp_path)
    poses = (nj.load_scene(path).cameras.camera_to_world for path in (tmp_path, capture))
    angles, distances = measure_pose_errors(*poses)
    assert angles.max() < 1 and distances.max() < 0.01
