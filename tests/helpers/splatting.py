"""A brute-force float64 Gaussian compositor: every Gaussian at every pixel, one at a time."""

import numpy as np
from scipy.spatial.transform import Rotation


def composite_gaussians(gaussians, camera, near=0.01):
    """Returns (height, width, channels + 2): the colors, the depth and the opacity."""
    means, scales, rotations, opacities, colors = (
        np.asarray(field, float) for field in vars(gaussians).values()
    )
    pose, focal, center = (
        np.asarray(x, float) for x in (camera.camera_to_world, camera.focal, camera.principal_point)
    )
    points = (means - pose[:3, 3]) @ pose[:3, :3]
    axes = pose[:3, :3].T @ Rotation.from_quat(rotations, scalar_first=True).as_matrix()
    limit = 1.3 * np.array(camera.size[::-1]) / (2 * np.abs(focal))
    pixels = np.indices(camera.size)[::-1].reshape(2, -1)
    sums, transmittance = np.zeros((colors.shape[1] + 1, pixels.shape[1])), np.ones(pixels.shape[1])
    for index in np.argsort(points[:, 2], kind="stable"):
        if (depth := points[index, 2]) <= near:
            continue
        slope = points[index, :2] / depth
        jacobian = focal[:, None] / depth * np.c_[np.eye(2), -slope.clip(-limit, limit)]
        factor = jacobian @ axes[index] * scales[index]
        offsets = pixels - (focal * slope + center)[:, None]
        distances = (np.linalg.inv(factor @ factor.T + 0.3 * np.eye(2)) @ offsets * offsets).sum(0)
        alpha = np.minimum(opacities[index] * np.exp(-np.minimum(distances, 100) / 2), 0.99)
        (covered,) = np.nonzero(alpha >= 1 / 255)
        sums[:, covered] += np.outer([*colors[index], depth], (alpha * transmittance)[covered])
        transmittance[covered] *= 1 - alpha[covered]
    return np.vstack([sums, 1 - transmittance]).T.reshape(*camera.size, -1)
