"""Writes a synthetic capture in each scene format, following that format's specification."""

import json
from dataclasses import dataclass, replace

import numpy as np
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

import nerfool_jax as nj
from nerfool_jax.scenes.procedural.generation import LOOK_AT

TO_OPENGL = np.diag([1, -1, -1, 1])
TEST_VIEW_COUNT = 12  # Size of the test split, in formats that store one.


@dataclass(frozen=True)
class SyntheticCapture:
    images: np.ndarray
    poses: np.ndarray  # (views, 4, 4), camera-to-world in OpenCV axes
    intrinsics: np.ndarray  # (views, 4): fx, fy, cx, cy, in pixels from the image corner
    points: np.ndarray

    @property
    def size(self):
        return self.images.shape[1:3]

    def select_views(self, views):
        """Returns the capture restricted to `views`, a slice or an index array."""
        return SyntheticCapture(
            self.images[views], self.poses[views], self.intrinsics[views], self.points
        )

    def save(self, directory, name="{:03d}.png"):
        """Saves each image as a PNG named `name.format(view)`, and returns the paths."""
        files = [directory / name.format(view) for view in range(len(self.images))]
        for file, image in zip(files, self.images, strict=True):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(file, "PNG")
        return files


def generate_capture(size=(48, 64)):
    """Returns a procedural scene, translated so that its cameras look at the origin."""
    scene = nj.load_scene("generated/5", size=size)
    cameras, poses = scene.cameras, np.array(scene.cameras.camera_to_world, float)
    poses[:, :3, 3] -= LOOK_AT
    pixels = np.moveaxis(np.indices(size)[::-1], 0, -1)
    camera_directions = np.dstack(
        [(pixels - cameras.principal_point[7]) / cameras.focal[7], np.ones(size)]
    )
    points = (camera_directions * scene.depths[7][..., None]) @ poses[7, :3, :3].T + poses[7, :3, 3]
    intrinsics = np.hstack([cameras.focal, cameras.principal_point + 0.5]).astype(float)
    return SyntheticCapture(
        np.array(scene.images_uint8), poses, intrinsics, points[::3, ::3].reshape(-1, 3)
    )


def make_blank_capture(size):
    """Returns 20 black views from seeded cameras around the origin, with varying intrinsics."""
    rng, poses = np.random.default_rng(0), np.tile(np.eye(4), (20, 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(rng.normal(size=(20, 3))).as_matrix()
    poses[:, :3, 3] = -poses[:, :3, 2] * rng.uniform(2.1, 5, (20, 1))
    intrinsics = rng.uniform(0.9, 1.1, (20, 4)) * size[1] * [1, 1, 0.5, 0.5 * size[0] / size[1]]
    return SyntheticCapture(np.zeros((20, *size, 3), np.uint8), poses, intrinsics, np.zeros((0, 3)))


def write_llff(directory, capture):
    capture.save(directory / "images")
    rows = [
        [
            *np.column_stack([down, right, -forward, position, [*capture.size, focal]]).ravel(),
            1.5,
            7,
        ]
        for (right, down, forward, position), focal in zip(
            capture.poses[:, :3].mT, capture.intrinsics[:, 0], strict=True
        )
    ]
    np.save(directory / "poses_bounds.npy", rows)


def write_transforms(directory, capture, name="images/{:03d}.png", **top_level_keys):
    frames = [
        {"file_path": file.relative_to(directory).as_posix(), "transform_matrix": matrix.tolist()}
        | dict(zip(("fl_x", "fl_y", "cx", "cy"), intrinsics.tolist(), strict=True))
        for file, matrix, intrinsics in zip(
            capture.save(directory, name),
            capture.poses @ TO_OPENGL,
            capture.intrinsics,
            strict=True,
        )
    ]
    document = {"h": capture.size[0], "w": capture.size[1], "frames": frames[::-1]} | top_level_keys
    (directory / "transforms.json").write_text(json.dumps(document))


def save_points(file, points):
    trimesh.PointCloud(points).export(file)


def write_blender(directory, capture):
    angle = 2 * np.arctan(capture.size[1] / 2 / capture.intrinsics[0, 0])
    capture = replace(capture, images=np.insert(capture.images, 3, 255, axis=-1))
    for split, views in (("test", slice(TEST_VIEW_COUNT)), ("train", slice(TEST_VIEW_COUNT, None))):
        capture.select_views(views).save(directory / split, "r_{}.png")
        frames = [
            {"file_path": f"./{split}/r_{i}", "transform_matrix": matrix.tolist()}
            for i, matrix in enumerate(capture.poses[views] @ TO_OPENGL)
        ]
        document = {"camera_angle_x": angle, "frames": frames}
        (directory / f"transforms_{split}.json").write_text(json.dumps(document))


def write_colmap_text(directory, capture, name="{:03d}.png", model="PINHOLE", distortion=()):
    files, lines = capture.save(directory / "images", name), {"cameras": [], "images": []}
    for view, (file, pose) in enumerate(zip(files, np.linalg.inv(capture.poses), strict=True)):
        image_id = len(files) - view  # COLMAP IDs need not follow file order.
        quaternion = np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1)
        lines["cameras"] += [
            (image_id, model, *capture.size[::-1], *capture.intrinsics[view], *distortion)
        ]
        image_name = file.relative_to(directory / "images").as_posix()
        lines["images"] += [(image_id, *quaternion, *pose[:3, 3], image_id, image_name), ()]
    lines["points3D"] = [(i, *point, 0, 0, 0, 1) for i, point in enumerate(capture.points, start=1)]
    (directory / "sparse" / "0").mkdir(parents=True)
    for part, rows in lines.items():
        text = "# A comment\n" + "".join(" ".join(map(str, row)) + "\n" for row in rows)
        (directory / "sparse" / "0" / f"{part}.txt").write_text(text, encoding="utf-8")


def write_colmap(directory, capture):
    from nerfool_jax.scenes.formats.colmap import import_pycolmap

    write_colmap_text(directory, capture)
    import_pycolmap().Reconstruction(directory / "sparse" / "0").write_binary(
        directory / "sparse" / "0"
    )
    for file in (directory / "sparse" / "0").glob("*.txt"):
        file.unlink()


def _write_object_split(directory, capture):
    (directory / "pose").mkdir(parents=True)
    for file, pose in zip(capture.save(directory / "rgb"), capture.poses, strict=True):
        np.savetxt(directory / "pose" / f"{file.stem}.txt", pose.reshape(1, 16))


def write_deepvoxels(directory, capture):
    """`directory` is ROOT/test/NAME. As in the dataset, the intrinsics are for a larger image."""
    focal, _, x, y = 2 * capture.intrinsics[0]
    height, width = 2 * np.array(capture.size)
    text = f"{focal} {x} {y} 0.\n0. 0. 0.\n0.\n1.\n{height} {width}\n"
    for split, views in (("test", slice(TEST_VIEW_COUNT)), ("train", slice(TEST_VIEW_COUNT, None))):
        _write_object_split(
            directory.parents[1] / split / directory.name, capture.select_views(views)
        )
        (directory.parents[1] / split / directory.name / "intrinsics.txt").write_text(text)


def write_scanned(directory, capture):
    _write_object_split(directory, capture)
    (directory / "intrinsics").mkdir()
    for view, (fx, fy, cx, cy) in enumerate(capture.intrinsics):
        matrix = [[fx, 0, cx, 0, 0, fy, cy, 0, 0, 0, 1, 0, 0, 0, 0, 1]]
        np.savetxt(directory / "intrinsics" / f"{view:03d}.txt", matrix)


def write_spaces(directory, capture):
    views = [
        {
            "relative_path": file.relative_to(directory).as_posix(),
            "height": float(capture.size[0]),
            "width": float(capture.size[1]),
            "focal_length": fx,
            "pixel_aspect_ratio": fy / fx,
            "principal_point": [cx, cy],
            "position": pose[:3, 3].tolist(),
            "orientation": Rotation.from_matrix(pose[:3, :3].T).as_rotvec().tolist(),
        }
        for file, pose, (fx, fy, cx, cy) in zip(
            capture.save(directory, "cam_{:02d}/image_000.JPG"),
            capture.poses,
            capture.intrinsics,
            strict=True,
        )
    ]
    (directory / "models.json").write_text(json.dumps([views[:10], views[10:]]))


def write_realestate(directory, capture):
    """`directory` is ROOT/frames/CLIP. Numeric and lexicographic timestamp order differ."""
    relative_intrinsics = capture.intrinsics / np.tile(capture.size[::-1], 2)
    rows = [
        (file.stem, *intrinsics, 0, 0, *pose[:3].ravel())
        for file, intrinsics, pose in zip(
            capture.save(directory, "{}33.png"),
            relative_intrinsics,
            np.linalg.inv(capture.poses),
            strict=True,
        )
    ]
    (directory.parents[1] / "cameras").mkdir(exist_ok=True)
    text = "\n".join(" ".join(map(str, row)) for row in [("video URL",), *rows])
    (directory.parents[1] / "cameras" / f"{directory.name}.txt").write_text(text + "\n")


def write_nsvf(directory, capture, test_prefix=2):
    """The last `TEST_VIEW_COUNT` views are the test split. The object is the box [-1, 1]^3."""
    (directory / "pose").mkdir(parents=True)
    for prefix, views in (
        (0, slice(-TEST_VIEW_COUNT)),
        (test_prefix, slice(-TEST_VIEW_COUNT, None)),
    ):
        files = capture.select_views(views).save(directory / "rgb", f"{prefix}_{{:04d}}.png")
        for file, pose in zip(files, capture.poses[views], strict=True):
            np.savetxt(directory / "pose" / f"{file.stem}.txt", pose)
    np.savetxt(directory / "intrinsics.txt", make_intrinsic_matrix(*capture.intrinsics[0]))
    (directory / "bbox.txt").write_text("-1 -1 -1 1 1 1 0.4\n")


def make_intrinsic_matrix(fx, fy, cx, cy):
    return np.array([[fx, 0, cx, 0], [0, fy, cy, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def save_mvsnet_cameras(directory, capture, depths="1.5 0.03", stride=1):
    def format_matrix(matrix):
        return "".join(" ".join(map(str, row)) + " \n" for row in matrix)

    directory.mkdir(parents=True, exist_ok=True)
    for view, (pose, intrinsics) in enumerate(zip(capture.poses, capture.intrinsics, strict=True)):
        extrinsic = format_matrix(np.linalg.inv(pose))
        intrinsic = format_matrix(make_intrinsic_matrix(*intrinsics / stride)[:3, :3])
        text = f"extrinsic\n{extrinsic}\nintrinsic\n{intrinsic}\n{depths}\n"
        (directory / f"{view:08d}_cam.txt").write_text(text)


def write_mvsnet(directory, capture):
    capture.save(directory / "images", "{:08d}.png")
    save_mvsnet_cameras(directory / "cams", capture)


def write_dtu(directory, capture, light=3):
    """`directory` is ROOT/Rectified/SCAN. As in the dataset, both sets of cameras are written."""
    directory.mkdir(parents=True, exist_ok=True)
    for position, image in enumerate(capture.images, start=1):
        Image.fromarray(image).save(directory / f"rect_{position:03d}_{light}_r5000.png")
    save_mvsnet_cameras(directory.parents[1] / "Cameras", capture, "425 2.5")
    save_mvsnet_cameras(directory.parents[1] / "Cameras" / "train", capture, "425.0 2.5", stride=4)


def write_idr(directory, capture, name="cameras.npz", center=(0, 0, 0), radius=1, factor=1):
    """`factor` multiplies the projection matrices, which are defined only up to scale."""
    capture.save(directory / "image", "{:06d}.png")
    arrays, sphere = {}, np.diag([radius, radius, radius, 1.0])
    sphere[:3, 3] = center
    for view, (pose, intrinsics) in enumerate(zip(capture.poses, capture.intrinsics, strict=True)):
        projection = make_intrinsic_matrix(*intrinsics - [0, 0, 0.5, 0.5]) @ np.linalg.inv(pose)
        arrays[f"world_mat_{view}"], arrays[f"scale_mat_{view}"] = factor * projection, sphere
        arrays[f"world_mat_inv_{view}"] = np.linalg.inv(factor * projection)
    np.savez(directory / name, **arrays)


# Format name -> writer, for each `write_FORMAT` function defined above this line.
WRITERS = {name[6:]: write for name, write in dict(globals()).items() if name.startswith("write_")}


def assert_similar(cameras, expected):
    """Asserts that `cameras` equals `expected` up to a similarity transform of the world frame."""

    def relative_poses(cameras):
        poses = np.linalg.inv(cameras.camera_to_world[0]) @ np.array(cameras.camera_to_world, float)
        poses[:, :3, 3] /= np.linalg.norm(poses[:, :3, 3])
        return poses

    np.testing.assert_allclose(relative_poses(cameras), relative_poses(expected), atol=2e-5)
    np.testing.assert_allclose(cameras.focal, expected.focal, rtol=1e-5)
    np.testing.assert_allclose(cameras.principal_point, expected.principal_point, atol=1e-3)


# For fixtures/loaders.npz: the directory and image size that IBRNet's loader expects, by format.
LOADER_CASES = {
    "blender": ("data/nerf_synthetic/lego", (40, 40)),
    "deepvoxels": ("data/deepvoxels/test/vase", (512, 512)),
    "scanned": ("data/google_scanned_objects/shoe", (40, 40)),
    "spaces": ("data/spaces_dataset/data/800/scene_000", (36, 48)),
    "realestate": ("data/RealEstate10K-subset/train/frames/clip", (450, 800)),
}


def write_loader_case(root, name):
    """Writes the dataset `LOADER_CASES[name]` under `root`, and returns its scene directory."""
    directory, size = LOADER_CASES[name]
    WRITERS[name](root / directory, make_blank_capture(size))
    return root / directory
