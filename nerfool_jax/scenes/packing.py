"""Packed collections: scenes that are decoded and resized once, for training at high throughput.

A scene's images are one uncompressed .npy array, so a crop reads only its own rows through a
memory map. docs/scaling.md describes the files.
"""

import json
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nerfool_jax.errors import SceneTooSmallError, UserError
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.scenes.scene import Scene

FORMAT_VERSION = 1
INDEX_FILE, CAMERA_FILE, IMAGE_FILE = "pack.json", "cameras.npz", "images.npy"
CAMERA_FIELDS = ("focal", "principal_point", "camera_to_world", "depth_range")
REMEDY = "Delete it, and run `nerfool pack` again."


@dataclass(frozen=True)
class PackedScene:
    """An entry of the index. A scene that is too small keeps its entry, and so its probability."""

    name: str
    digest: str  # Names the scene's directory.
    skip_reason: str = ""


@dataclass(frozen=True)
class PackIndex:
    """The contents of `INDEX_FILE`."""

    source_digest: str  # Of the collection that was packed, so both have one run fingerprint.
    factor: float
    scenes: tuple[PackedScene, ...]

    def to_json(self) -> str:
        """Returns the text that `read_pack_index` parses."""
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=1)


def read_pack_index(file: Path) -> PackIndex | None:
    """Returns the index in `file`, or None if there is no such file."""
    if not file.is_file():
        return None
    try:
        record = json.loads(file.read_bytes())
        if (version := record["format_version"]) == FORMAT_VERSION:
            scenes = tuple(
                PackedScene(str(s["name"]), bytes.fromhex(s["digest"]).hex(), str(s["skip_reason"]))
                for s in record["scenes"]
            )
            if not scenes:
                raise ValueError("The index lists no scene.")
            return PackIndex(str(record["source_digest"]), float(record["factor"]), scenes)
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise UserError(f"{file} is corrupt. {REMEDY}") from error
    raise UserError(f"{file} has format version {version!r:.20}. Upgrade nerfool-jax to read it.")


def write_packed_scene(scene: Scene, directory: Path, executor: Executor) -> None:
    """Writes `scene` to the new `directory`, decoding its images on `executor`."""
    directory.mkdir()
    shape = len(scene), *scene.cameras.size, 3
    with (directory / IMAGE_FILE).open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for image in executor.map(scene.images_uint8.__getitem__, range(len(scene)), buffersize=32):
            file.write(image.tobytes())
    arrays = {name: getattr(scene.cameras, name) for name in CAMERA_FIELDS}
    arrays |= {"bounds": scene.bounds, "unit": scene.unit, "factor": scene.factor}
    arrays |= {"test_views": scene.test_views, "source_views": scene.source_views}
    if scene.anchors is not None:
        arrays["anchors"] = scene.anchors
    np.savez(directory / CAMERA_FILE, **arrays)


def read_packed_scene(collection: Path, entry: PackedScene) -> Scene:
    """Returns the scene `entry` of the packed directory `collection`."""
    if entry.skip_reason:
        raise SceneTooSmallError(entry.skip_reason)
    directory = collection / entry.digest
    try:
        with np.load(directory / CAMERA_FILE) as archive:
            arrays = dict(archive)
        images = _MappedImages(directory / IMAGE_FILE)
        if images.shape[::3] != (len(arrays["focal"]), 3):
            raise ValueError("The images do not match the cameras.")
        return Scene(
            name=entry.name,
            cameras=Camera(
                **{name: arrays[name] for name in CAMERA_FIELDS}, size=images.shape[1:3]
            ),
            images_uint8=images,
            bounds=arrays["bounds"],
            test_views=tuple(arrays["test_views"].tolist()),
            source_views=tuple(arrays["source_views"].tolist()),
            anchors=arrays.get("anchors"),
            unit=float(arrays["unit"]),
            factor=float(arrays["factor"]),
        )
    except Exception as error:  # Corrupt bytes make zipfile raise nearly anything.
        raise UserError(f"{directory} is corrupt or incomplete. {REMEDY}") from error


class _MappedImages(Sequence[np.ndarray]):
    """Maps each image only while it is in use, so neither memory nor open files accumulate."""

    def __init__(self, file: Path) -> None:
        images = np.lib.format.open_memmap(file, mode="r")  # Checks the file's length.
        if images.dtype != np.uint8 or not images.flags.c_contiguous:
            raise ValueError("The images must be uint8, in row-major order.")
        self._file, self._offset, self.shape = str(file), images.offset, images.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        offset = self._offset + range(len(self))[index] * int(np.prod(self.shape[1:]))
        return np.asarray(np.memmap(self._file, np.uint8, "r", offset, self.shape[1:]))
