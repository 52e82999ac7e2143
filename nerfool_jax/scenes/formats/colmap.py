"""Reads COLMAP sparse models, binary and text, with pycolmap."""

import contextlib
import functools
import importlib
import signal
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.camera_files import wrap_parse_errors
from nerfool_jax.scenes.capture import Capture, invert_poses, normalize_poses
from nerfool_jax.scenes.depth_bounds import Points, make_user_capture
from nerfool_jax.scenes.formats import colmap_files
from nerfool_jax.scenes.image_matching import list_image_directories, match_images_by_name
from nerfool_jax.scenes.intrinsics import Lens, NormalizedCoordinates
from nerfool_jax.scenes.reader import Format

# Glob patterns. The mapper writes a numbered model for each connected set of images, in no order.
MODEL_DIRECTORIES = (
    "sparse/[0-9]*",
    "sparse",
    "colmap/sparse/[0-9]*",
    "colmap_sparse/[0-9]*",
    "text",
    "colmap_text",
    ".",
)
MODEL_SUFFIXES = (".bin", ".txt")
MODEL_FILE_STEMS = ("cameras", "images", "points3D")
POINT_CLOUD_FILES = ("points3D.ply", "points3d.ply")  # As Gaussian splatting tools write them.


@functools.cache
def import_pycolmap() -> Any:
    """Imports and returns pycolmap, restoring the SIGTERM handler that the import replaces.

    Make the first call from the main thread, since only that thread can set signal handlers.
    """
    handler = signal.getsignal(signal.SIGTERM)
    try:
        pycolmap = importlib.import_module("pycolmap")
    except ImportError as error:
        raise UserError(
            "COLMAP models need pycolmap: pip install 'pycolmap>=4.2', on Python 3.14"
        ) from error
    with contextlib.suppress(TypeError, ValueError):
        signal.signal(signal.SIGTERM, handler)
    return pycolmap


def read_colmap(directory: Path, file: Path) -> Capture:
    """Reads the model whose `images.bin` or `images.txt` is `file`, in the scene `directory`."""
    model = _load_reconstruction(file)
    images = [model.images[image_id] for image_id in model.reg_image_ids()]
    names = [unquote(i.name) if file.suffix == ".txt" else i.name for i in images]
    root = next(filter(list_image_directories, _list_project_directories(directory, file)), None)
    paths = [f"images/{name}" for name in names] if root else names
    matches = match_images_by_name(root or directory, paths, file)
    images, names = ([values[i] for i in matches.indices] for values in (images, names))
    poses = invert_poses(
        normalize_poses([image.cam_from_world().matrix() for image in images], file, names)
    )
    camera_ids = {image.camera_id for image in images}
    lenses = {i: _convert_camera(file, model.cameras[i]) for i in camera_ids}
    view_lenses = [lenses[image.camera_id] for image in images]
    capture = make_user_capture(file, matches, poses, view_lenses, _read_points(file))
    capture = replace(capture, notes=[*_describe_model_choice(directory, file), *capture.notes])
    if root in (None, directory):
        return capture
    return replace(capture, root=root, camera_files=sorted(file.parent.resolve().glob("[!.]*.*")))


def _list_project_directories(directory: Path, file: Path) -> list[Path]:
    """Returns the candidate parents of `images/`. `directory` may be a project's `sparse/1`."""
    model = file.parent.resolve()
    suffixes = (Path(name) for name in MODEL_DIRECTORIES if name != "." and model.match(name))
    return [directory, *(model.parents[len(suffix.parts) - 1] for suffix in suffixes)]


def _list_models(directory: Path, pattern: str) -> dict[Path, Path]:
    """Returns {model directory: its `images.bin`, or else `images.txt`} for the glob `pattern`."""
    return {
        file.parent: file
        for suffix in reversed(MODEL_SUFFIXES)
        for file in directory.glob(f"{pattern}/images{suffix}")
        if file.is_file() and (file.parent.name.isdigit() or "*" not in pattern)  # Not "0_old".
    }


def _find_model_file(name: str, directory: Path) -> Path | None:
    """Returns the file `name` of the first model that has it. Of numbered models, the largest."""
    for pattern in MODEL_DIRECTORIES:
        if files := sorted(_list_models(directory, pattern).values()):
            largest = max(files, key=colmap_files.count_images) if files[1:] else files[0]
            if (file := largest.with_name(name)).is_file():
                return file
    return None


def _describe_model_choice(directory: Path, file: Path) -> list[str]:
    """Returns notes on the models in `directory` beside that of `file`, and on its unused files."""
    notes = []
    for pattern in MODEL_DIRECTORIES:
        if file.parent in (models := _list_models(directory, pattern)) and len(models) > 1:
            notes.append(
                f"Read {file.parent}, the largest of {len(models)} COLMAP models. "
                "To read another, give its path."
            )
    if file.with_name("test.txt").exists():  # Gaussian splatting's optional list of test images.
        notes.append("test.txt is ignored; every 8th view is a test view.")
    return notes


def _list_part_files(file: Path, stem: str) -> list[Path]:
    """Returns the files named `stem` beside `file`: in its format, then in the other."""
    suffixes = sorted(MODEL_SUFFIXES, key=file.suffix.__ne__)
    return [part for suffix in suffixes if (part := file.with_name(stem + suffix)).exists()]


def _read_points(file: Path) -> Points:
    """Returns the first nonempty point cloud of the model, or no points."""
    ply_files = filter(Path.exists, map(file.with_name, POINT_CLOUD_FILES))
    clouds = map(colmap_files.read_points, [*_list_part_files(file, "points3D"), *ply_files])
    return next(filter(len, clouds), np.zeros((0, 3)))


def _convert_camera(file: Path, camera: Any) -> Lens:
    if not camera.is_perspective():
        raise UserError(
            f"{file.parent} has {camera.model_name} cameras. Only perspective and fisheye "
            "cameras are supported."
        )
    focal = camera.focal_length_x, camera.focal_length_y
    center = camera.principal_point_x, camera.principal_point_y
    # Copy the camera, so that the closure does not keep the whole reconstruction in memory.
    camera = import_pycolmap().Camera(camera.todict())

    def distort(coordinates: NormalizedCoordinates) -> NormalizedCoordinates:
        points = np.pad(coordinates.reshape(-1, 2), ((0, 0), (0, 1)), constant_values=1)
        return ((camera.img_from_cam(points) - center) / focal).reshape(coordinates.shape)

    is_pinhole = camera.is_undistorted() and not camera.is_perspective_fisheye()
    return Lens((camera.height, camera.width), focal, center, None if is_pinhole else distort)


def _load_reconstruction(file: Path) -> Any:
    """Loads the model's cameras and poses from validated temporary copies, without any points."""
    camera_file = next(iter(_list_part_files(file, "cameras")), None)
    if not camera_file:
        raise UserError(f"{file.with_stem('cameras')} is missing. Export the model again.")
    model = import_pycolmap().Reconstruction()
    readers = {".bin": model.read_binary, ".txt": model.read_text}
    with tempfile.TemporaryDirectory() as directory, wrap_parse_errors(file.parent):
        for stem in MODEL_FILE_STEMS:
            Path(directory, f"{stem}.bin").write_bytes(colmap_files.COUNT.pack(0))
            Path(directory, f"{stem}.txt").touch()
        colmap_files.copy_cameras(
            camera_file, Path(directory, camera_file.name), _get_parameter_count
        )
        if camera_file.suffix != file.suffix:  # pycolmap reads one format, so convert the cameras.
            readers[camera_file.suffix](directory)
            (model.write_binary if file.suffix == ".bin" else model.write_text)(directory)
            for rig_file in (*Path(directory).glob("rigs.*"), *Path(directory).glob("frames.*")):
                rig_file.unlink()  # If they exist, pycolmap takes the poses from them.
        colmap_files.copy_poses(file, Path(directory, file.name))
        readers[file.suffix](directory)
    return model


@functools.cache
def _get_parameter_count(model: int) -> int:
    pycolmap = import_pycolmap()
    return len(
        pycolmap.Camera.create_from_model_id(0, pycolmap.CameraModelId(model), 1, 1, 1).params
    )


FORMATS = {
    "colmap": Format(functools.partial(_find_model_file, "images.bin"), read_colmap),
    "colmap_text": Format(functools.partial(_find_model_file, "images.txt"), read_colmap),
}
