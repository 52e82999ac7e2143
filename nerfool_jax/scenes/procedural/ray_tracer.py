"""A ray tracer for seeded scenes of textured spheres and boxes on a floor, in front of a wall.

The world has y up and is viewed from z = 0 toward negative z. Surfaces are Lambertian, so color is
view-independent. Vectors have their three components on the first axis.
"""

import colorsys
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

FLOOR_Y, WALL_Z = -1.0, -5.5
AMBIENT = 0.55

Vectors = Float[np.ndarray, "3 _rays"]
Scalars = Float[np.ndarray, " _rays"]


class Shape(Protocol):
    """A surface that rays can intersect."""

    def intersect(self, origins: Vectors, directions: Vectors) -> Scalars:
        """Returns the ray parameter t of the first hit, `origins + t * directions`, or inf."""

    def compute_normal(self, points: Vectors) -> Vectors:
        """Returns the outward unit normals at `points`, which lie on the surface."""


@dataclass(frozen=True)
class Plane:
    """The plane on which coordinate `axis` equals `offset`."""

    axis: int
    offset: float

    def intersect(self, origins: Vectors, directions: Vectors) -> Scalars:
        distance = (self.offset - origins[self.axis]) / directions[self.axis]
        return np.where(distance > 0, distance, np.inf)

    def compute_normal(self, points: Vectors) -> Vectors:
        return np.eye(3, dtype=np.float32)[:, self.axis, None]


@dataclass(frozen=True)
class Sphere:
    """A sphere. `center` has shape (3, 1)."""

    center: Vectors
    radius: float

    def intersect(self, origins: Vectors, directions: Vectors) -> Scalars:
        to_center, squared_length = self.center - origins, _dot(directions, directions)
        projection = _dot(to_center, directions)
        discriminant = projection**2 - squared_length * (
            _dot(to_center, to_center) - self.radius**2
        )
        distance = (projection - np.sqrt(discriminant.clip(0))) / squared_length
        return np.where((discriminant > 0) & (distance > 0), distance, np.inf)

    def compute_normal(self, points: Vectors) -> Vectors:
        return (points - self.center) / self.radius


@dataclass(frozen=True)
class Box:
    """An oriented box, intersected by the slab method. `center` and `half_sides` are (3, 1)."""

    center: Vectors
    half_sides: Vectors
    axes: Float[np.ndarray, "3 3"]  # As rows.

    def intersect(self, origins: Vectors, directions: Vectors) -> Scalars:
        inverse_directions = 1 / _matmul(self.axes, directions)
        slab_center, half_extent = (
            _matmul(self.axes, self.center - origins) * inverse_directions,
            self.half_sides * abs(inverse_directions),
        )
        entry_distance, exit_distance = (
            (slab_center - half_extent).max(axis=0),
            (slab_center + half_extent).min(axis=0),
        )
        return np.where(
            (entry_distance < exit_distance) & (entry_distance > 0), entry_distance, np.inf
        )

    def compute_normal(self, points: Vectors) -> Vectors:
        local = _matmul(self.axes, points - self.center) / self.half_sides
        return _matmul(self.axes.T, np.sign(local) * (abs(local) == abs(local).max(axis=0)))


@dataclass(frozen=True)
class Texture:
    """A two-color texture (stripes, checks or marble), with fine noise for stereo matching."""

    colors: tuple[Vectors, Vectors]
    wave_vectors: Float[np.ndarray, "n 3"]  # One for stripes, two for checks.
    noise_vectors: Float[np.ndarray, "6 3"]
    warp_strength: float  # Amplitude of the phase noise, in radians.
    sharpness: float

    def compute_color(self, points: Vectors) -> Vectors:
        """Returns the RGB albedo at `points`."""
        warp, grain = (np.sin(_matmul(self.noise_vectors, s * points)).mean(axis=0) for s in (1, 7))
        pattern = np.sin(_matmul(self.wave_vectors, points) + self.warp_strength * warp).prod(
            axis=0
        )
        mix = 0.5 + 0.5 * np.tanh(self.sharpness * pattern)
        return (self.colors[0] * mix + self.colors[1] * (1 - mix)) * (0.92 + 0.14 * grain)


class ProceduralScene:
    """Random shapes, textures and a directional light, all drawn from `rng`."""

    def __init__(self, rng: np.random.Generator) -> None:
        hue = rng.random()
        light = _make_vector(rng.uniform(-0.9, 0.9), 1, rng.uniform(0.5, 0.9))
        self._light = light / np.linalg.norm(light)
        self._shapes: list[Shape] = [Plane(1, FLOOR_Y), Plane(2, WALL_Z), *_sample_objects(rng)]
        self._textures = [
            _sample_texture(rng, hue + 0.38 * i, is_background=isinstance(shape, Plane))
            for i, shape in enumerate(self._shapes)
        ]

    def trace(self, origin: Vectors, directions: Vectors) -> tuple[Vectors, Scalars]:
        """Returns each ray's RGB color in [0, 1], and its ray parameter t at the first hit."""
        with np.errstate(divide="ignore", invalid="ignore"):  # A ray may be parallel to a face.
            distances = np.stack([shape.intersect(origin, directions) for shape in self._shapes])
            nearest, distance = distances.argmin(axis=0), distances.min(axis=0)
            points = origin + distance * directions
            normals, colors = np.empty_like(points), np.empty_like(points)
            for i, (shape, texture) in enumerate(zip(self._shapes, self._textures, strict=True)):
                hit = np.flatnonzero(nearest == i)
                hit_points = points.take(hit, axis=1)
                normals[:, hit], colors[:, hit] = (
                    shape.compute_normal(hit_points),
                    texture.compute_color(hit_points),
                )
            shadow_origins = points + 1e-3 * normals
            shadow_distances = np.stack(
                [shape.intersect(shadow_origins, self._light) for shape in self._shapes]
            )
            is_lit = np.isinf(shadow_distances).all(axis=0)
        diffuse = _dot(normals, self._light).clip(0) * is_lit
        brightness = AMBIENT + 0.1 * normals[1] + 0.55 * diffuse
        return (colors * brightness).clip(0, 1), distance


def _sample_objects(rng: np.random.Generator) -> list[Shape]:
    """Returns three rows of shapes, larger toward the back, so that they occlude one another."""
    shapes: list[Shape] = []
    for z, count, size in ((-2.2, 2, 0.24), (-3.2, 3, 0.36), (-4.5, 3, 0.52)):
        for slot in np.linspace(-1, 1, count):
            radius, yaw = float(size * rng.uniform(0.8, 1.2)), rng.uniform(0, np.pi)
            x, depth = np.add((slot * -z * 0.11 * count, z), rng.uniform(-0.2, 0.2, 2))
            if rng.random() < 0.55:
                shapes.append(Sphere(_make_vector(x, FLOOR_Y + radius, depth), radius))
                continue
            half_extent = radius * _make_vector(0.75, rng.uniform(0.7, 1.9), 0.75)
            cos, sin = np.cos(yaw), np.sin(yaw)
            axes = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]], np.float32)
            shapes.append(
                Box(_make_vector(x, FLOOR_Y + half_extent[1, 0], depth), half_extent, axes)
            )
    return shapes


def _sample_texture(rng: np.random.Generator, hue: float, *, is_background: bool) -> Texture:
    saturation = rng.uniform(0.2, 0.45) if is_background else rng.uniform(0.6, 0.9)
    saturated_color = colorsys.hsv_to_rgb(hue % 1, saturation, rng.uniform(0.55, 0.9))
    light_color = colorsys.hsv_to_rgb((hue + rng.uniform(-0.12, 0.12)) % 1, 0.4 * saturation, 0.97)
    axes, _ = np.linalg.qr(rng.normal(size=(3, 3)))
    frequency = rng.uniform(5, 9) if is_background else rng.uniform(10, 20)
    return Texture(
        colors=(_make_vector(*saturated_color), _make_vector(*light_color)),
        wave_vectors=(frequency * axes[: rng.integers(1, 3)]).astype(np.float32),
        noise_vectors=rng.normal(0, 0.3 * frequency, (6, 3)).astype(np.float32),
        warp_strength=float(rng.choice([0, 0, 7])),
        sharpness=float(rng.uniform(3, 8)),
    )


def _make_vector(*components: float) -> Vectors:
    return np.array(components, np.float32)[:, None]


def _dot(a: Float[np.ndarray, "3 ..."], b: Vectors) -> Scalars:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _matmul(matrix: np.ndarray, vectors: Vectors) -> np.ndarray:
    """Returns `matrix @ vectors` without BLAS, whose threads would compete with the caller's."""
    return np.stack([_dot(row, vectors) for row in matrix])
