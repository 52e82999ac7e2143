"""Composes side-by-side video frames, and writes them as GIF or MP4."""

import importlib.util
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np
from PIL import Image, ImageDraw

from nerfool_jax.errors import UserError
from nerfool_jax.models.protocol import Rendering
from nerfool_jax.quantization import to_uint8
from nerfool_jax.storage.atomic_write import write_bytes_atomically
from nerfool_jax.visualization.color_maps import RGBImage, colorize_depth

H264_CRF = 18  # The default of 23 blurs the attack's high-frequency artifacts.


def check_video_encoder(format: str) -> None:
    """Raises `UserError` if the encoder for `format` ("gif" or "mp4") is not installed."""
    if format == "mp4" and not importlib.util.find_spec("av"):
        raise UserError(
            "video.format=mp4 needs PyAV, which is not installed. "
            "Run pip install av, or set video.format=gif."
        )


def compose_frame(renders: dict[str, Rendering], reference_depth: np.ndarray) -> np.ndarray:
    """Returns a uint8 frame of shape (2 * height, len(renders) * width, 3).

    Args:
        renders: One column each, labeled with its key, with the color above the depth.
        reference_depth: The depth map that sets the color range. Pass the same one for all frames.
    """
    columns = []
    for label, render in renders.items():
        depth_image = colorize_depth(np.asarray(render.depth), reference_depth)
        column = Image.fromarray(np.vstack([to_uint8(render.rgb), depth_image]))
        font_size = max(10, column.height // 40)
        ImageDraw.Draw(column).text(
            (4, 2), label, font_size=font_size, stroke_width=1, stroke_fill="black"
        )
        columns.append(np.asarray(column))
    return np.hstack(columns)


def write_video(file: Path, frames: Iterable[RGBImage], frame_rate: int) -> None:
    """Atomically writes `frames` at `frame_rate` per second. MP4 needs an even height and width.

    `file` ends in .gif or .mp4. A failed write raises an `OSError` that names it.
    """
    buffer = io.BytesIO()  # Encoding in memory keeps disk errors out of the encoders.
    encode = _encode_gif if file.suffix == ".gif" else _encode_mp4
    encode(buffer, frames, frame_rate)
    write_bytes_atomically(file, buffer.getvalue())


def _encode_gif(buffer: io.BytesIO, frames: Iterable[RGBImage], frame_rate: int) -> None:
    plugin: Any = iio.imopen(buffer, "w", plugin="pillow", extension=".gif")
    with plugin as writer:
        for frame in frames:
            writer.write(frame, colors=256, duration=1000 / frame_rate, loop=0)


def _encode_mp4(buffer: io.BytesIO, frames: Iterable[RGBImage], frame_rate: int) -> None:
    plugin: Any = iio.imopen(buffer, "w", plugin="pyav", extension=".mp4")
    with plugin as writer:
        writer.init_video_stream("libx264", fps=frame_rate, pixel_format="yuv420p")
        # imageio has no parameter for codec options.
        writer._video_stream.cctx.options = {"crf": str(H264_CRF)}
        for frame in frames:
            writer.write_frame(frame)
