"""Importing photographs and video frames, and selecting the pairs to match."""

import os
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nerfool_jax import Listener, UserError
from nerfool_jax.reconstruction import photographs
from nerfool_jax.reconstruction.pair_selection import NEIGHBOR_COUNT, select_pairs
from nerfool_jax.reconstruction.unposed_images import write_working_copy
from nerfool_jax.reconstruction.video_frames import extract_frames
from tests.helpers.captures import generate_texture, write_video

TEXTURES = [generate_texture(seed, (48, 64)) for seed in range(40)]


def import_directory(directory, output_directory):
    files, skipped = photographs.list_photographs(directory, "marker.json")
    names, rejected = photographs.import_photographs(files, directory, output_directory, Listener())
    return names, skipped | rejected


def identify_texture(file):
    """Returns the index of the texture in `file`, which must be neither rotated nor blurred."""
    errors = np.abs(np.asarray(Image.open(file), float) - TEXTURES).mean(axis=(1, 2, 3))
    assert errors.min() < 8
    return int(errors.argmin())


def test_import_photographs_keeps_names_and_bytes_and_reports_other_files(tmp_path):
    source, output = tmp_path / "input", tmp_path / "output"
    kept = ["a b/1.JPG", "c/1.JPG", "é [1] #%.png", "scan.tif"]
    renamed = {"a\\b.jpg": "a%5Cb.jpg", os.fsdecode(b"\xff\n.jpg"): "%FF%0A.jpg"}
    ignored = ["images_4/1.jpg", "scene/1.jpg", "._1.jpg", "c/1.tif"]
    for name, texture in zip([*kept, *renamed, *ignored], TEXTURES, strict=False):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(texture).save(source / name)
    for name in ("scene/marker.json", "clip.mov", "empty.jpg"):
        (source / name).touch()
    (source / "scan copy.tif").write_bytes((source / "scan.tif").read_bytes())
    names, skipped = import_directory(source, output)
    kept[-1] = "scan copy.tif"  # The first of two identical files.
    assert set(names) == {*kept, *renamed.values()}
    for original, name in ({name: name for name in kept} | renamed).items():
        assert (output / name).read_bytes() == (source / original).read_bytes()
    assert set(skipped) == {"images_4", "scene", "c/1.tif", "clip.mov", "empty.jpg", "scan.tif"}


@pytest.mark.parametrize("name", ["1.HEIC", "1.jpg"])
def test_import_photographs_converts_heic_to_upright_jpeg(name, tmp_path):
    image = Image.fromarray(np.rot90(TEXTURES[3]))
    image.getexif().update({Base.Orientation: 6, Base.Make: "Apple"})
    image.info["exif"] = image.getexif().tobytes()
    pillow_heif.register_heif_opener()
    image.save(tmp_path / name, "HEIF", quality=90, exif=image.info["exif"])
    assert import_directory(tmp_path, tmp_path / "output") == ({"1.jpg": name}, {})
    assert identify_texture(tmp_path / "output" / "1.jpg") == 3
    exif = Image.open(tmp_path / "output" / "1.jpg").getexif()
    assert (exif[Base.Make], exif.get(Base.Orientation, 1)) == ("Apple", 1)


def test_missing_extras_are_named(tmp_path, monkeypatch):
    (tmp_path / "1.heic").touch()
    for module in ("pillow_heif", "av"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r"1\.heic needs .* pip install pillow-heif"):
        import_directory(tmp_path, tmp_path / "output")
    with pytest.raises(UserError, match="pip install av"):
        extract_frames(tmp_path / "1.mp4", tmp_path, 4, Listener())


def test_list_photographs_limits_file_count(tmp_path):
    for index in range(1001):
        (tmp_path / f"{index}.jpg").touch()
    with pytest.raises(UserError, match="over 1,000 photographs"):
        photographs.list_photographs(tmp_path, "marker.json")


def test_write_working_copy_keeps_stored_orientation_and_focal_length(tmp_path):
    images = []
    for focal_length, orientation in ((26, 6), (26, 0), (52, 1)):
        exif = Image.Exif()
        exif.update({Base.Orientation: orientation})
        exif[IFD.Exif] = {Base.FocalLengthIn35mmFilm: focal_length}
        Image.new("RGB", (3200, 100)).save(tmp_path / "1.jpg", exif=exif)
        images.append(write_working_copy(tmp_path, "1.jpg", tmp_path / "copy.jpg"))
    assert images[0].camera_key == images[1].camera_key != images[2].camera_key
    assert [(i.size, i.is_rotated) for i in images[:2]] == [
        ((100, 3200), True),
        ((100, 3200), False),
    ]
    copy = Image.open(tmp_path / "copy.jpg")
    assert copy.size == (1600, 50) and Base.Orientation not in copy.getexif()
    assert copy.getexif().get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] == 52


@pytest.mark.parametrize(("rotation", "keyframe_interval"), [(-90, 250), (180, 2)])
def test_extract_frames_selects_sharp_upright_frames(rotation, keyframe_interval, tmp_path):
    sharp_indices = [2, 18, 20, 36]
    frames = [
        np.rot90(
            ndimage.gaussian_filter(texture, (2, 2, 0) * np.array(i not in sharp_indices)),
            -rotation // 90,
        ).copy()
        for i, texture in enumerate(TEXTURES)
    ]
    video = write_video(tmp_path / "a: b.mov", frames, rotation, keyframe_interval)
    timestamps = extract_frames(video, tmp_path, 4, Listener())
    assert [identify_texture(tmp_path / name) for name in timestamps] == sharp_indices
    assert list(timestamps.values()) == ["0.200 s", "1.800 s", "2.000 s", "3.600 s"]


def test_extract_frames_drops_repeated_frames(tmp_path):
    video = write_video(tmp_path / "video.mkv", np.repeat(TEXTURES[:3], 4, axis=0))
    names = extract_frames(video, tmp_path, 60, Listener())
    assert [identify_texture(tmp_path / name) for name in names] == [0, 1, 2]


def test_select_pairs_finds_overlap_in_any_order_and_connects_groups():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(700, 128))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    positions = rng.permutation(60)  # View p shares features with the views p - 1 and p + 1.
    descriptors = [features[10 * p : 10 * p + 20] for p in positions] + [features[:0]]
    pairs = select_pairs(descriptors, Listener())
    neighbors = {
        (a, b) for b in range(60) for a in range(b) if abs(positions[a] - positions[b]) == 1
    }
    assert neighbors <= set(pairs) and len(pairs) <= (NEIGHBOR_COUNT + 2) * 61
    assert (
        connected_components(coo_array((np.ones(len(pairs)), np.transpose(pairs)), (61, 61)))[0]
        == 1
    )
