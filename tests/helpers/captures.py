"""Unposed captures for `reconstruct`, and the comparison of recovered poses with known ones."""

import av
import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

FOCAL = 300


def generate_texture(seed, size=(192, 256)):
    """Returns a uint8 image of blobs at two scales."""
    noise = np.random.default_rng(seed).normal(size=(2, *size))
    gray = sum(
        s * ndimage.gaussian_filter(layer, s) for layer, s in zip(noise, (2, 5), strict=True)
    )
    return np.stack([(128 + 130 * gray).clip(0, 255).astype(np.uint8)] * 3, axis=-1)


def render_corner(seed, view_count, size=(192, 256)):
    """Returns images of two textured walls, z = 5 - |x|, and their camera-to-world poses."""
    texture, images, poses = generate_texture(seed, (512, 512))[..., 0], [], []
    y, x = np.indices(size) + 0.5 - np.reshape(size, (2, 1, 1)) / 2
    for index, angle in enumerate(np.linspace(-0.25, 0.25, view_count)):
        axes = Rotation.from_rotvec([0.08 * (-1) ** index, angle, 0]).as_matrix()
        origin = [0, 0, 4.5] - 4.5 * axes[:, 2]
        directions = np.stack([x, y, np.full(size, FOCAL)], axis=-1) @ axes.T
        normals = np.array([[1, 0, 1], [-1, 0, 1]])
        distances = ((5 - normals @ origin) / (directions @ normals.T)).min(axis=-1)
        points = origin + distances[..., None] * directions
        coordinates = 256 + 70 * np.moveaxis(points[..., :2], -1, 0)
        image = ndimage.map_coordinates(texture, coordinates, order=1)
        images.append(Image.fromarray(image))
        poses.append(np.column_stack([axes, origin]))
    return images, np.array(poses)


def write_video(file, frames, rotation=0, keyframe_interval=250):
    """Writes H.264 at 10 frames per second. `rotation` is counterclockwise, applied on display."""
    with av.open(str(file), "w") as container:
        options = {"g": str(keyframe_interval), "sc_threshold": "0", "preset": "veryfast"}
        height, width = frames[0].shape[:2]
        stream = container.add_stream("libx264", 10, options, width=width, height=height)
        stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file


def measure_pose_errors(actual, expected):
    """Returns each view's errors after a similarity alignment of the camera-to-world poses.

    They are the rotation in degrees, and the position as a fraction of the cameras' diameter.
    """
    rotations = [Rotation.from_matrix(np.array(p[:, :3, :3], float)) for p in (actual, expected)]
    alignment = (rotations[1] * rotations[0].inv()).mean()
    source, target = (np.array(p[:, :3, 3] - p[:, :3, 3].mean(axis=0)) for p in (actual, expected))
    source = alignment.apply(source)
    residuals = source * abs((source * target).sum()) / (source**2).sum() - target
    diameter = np.linalg.norm(target[:, None] - target, axis=-1).max()
    angles = (rotations[1].inv() * alignment * rotations[0]).magnitude()
    return np.degrees(angles), np.linalg.norm(residuals, axis=1) / diameter
