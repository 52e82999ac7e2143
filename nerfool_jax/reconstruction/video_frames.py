"""Extracts a bounded number of sharp, distinct and upright frames from a video."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from nerfool_jax.errors import UserError
from nerfool_jax.reconstruction.unposed_images import JPEG_OPTIONS
from nerfool_jax.runtime.listener import Listener

CANDIDATES_PER_FRAME = 4  # With this many keyframes per extracted frame, no others are decoded.
THUMBNAIL_SIDE = 512
MIN_FRAME_DIFFERENCE = 2  # Mean absolute 8-bit difference, above that of sensor and codec noise.


class _Candidate(NamedTuple):
    position: int  # Among the decoded frames.
    frame: Any
    thumbnail: np.ndarray


def extract_frames(
    video: Path, image_directory: Path, max_frame_count: int, listener: Listener
) -> dict[str, str]:
    """Writes the sharpest frame of each of `max_frame_count` equal intervals, as a JPEG.

    A frame that hardly differs from the previous one is dropped: as a source view, it would be a
    copy of the ground truth. Returns {file name: timestamp}.
    """
    # Containers need not store a frame count, but counting packets needs no decoding.
    with _open_video_stream(video) as stream:
        is_keyframe = [bool(p.is_keyframe) for p in stream.container.demux(stream) if p.size]
    keyframes_only = sum(is_keyframe) >= CANDIDATES_PER_FRAME * max_frame_count
    candidate_count = sum(is_keyframe) if keyframes_only else len(is_keyframe)
    timestamps: dict[str, str] = {}
    previous = None
    for _, interval in itertools.groupby(
        _decode_candidates(video, keyframes_only),
        lambda candidate: candidate.position * max_frame_count // candidate_count,
    ):
        position, frame, thumbnail = max(interval, key=_measure_sharpness)
        listener.task("Extracting frames", position, candidate_count)
        if previous is None or np.abs(thumbnail - previous).mean() >= MIN_FRAME_DIFFERENCE:
            name, previous = f"frame_{len(timestamps):04d}.jpg", thumbnail
            _convert_to_upright_image(frame).save(image_directory / name, **JPEG_OPTIONS)
            timestamps[name] = f"frame {position}" if frame.time is None else f"{frame.time:.3f} s"
    return timestamps


@contextlib.contextmanager
def _open_video_stream(video: Path) -> Iterator[Any]:
    try:
        import av
    except ImportError as error:
        raise UserError(
            f"The video {video} needs PyAV, which is not installed. Run pip install av."
        ) from error
    try:
        # The whitelist keeps a playlist from opening URLs.
        with av.open(str(video.absolute()), options={"protocol_whitelist": "file"}) as container:
            if (stream := container.streams.best("video")) is None:
                raise UserError(f"{video} has no video stream. Pass a video or a directory.")
            yield stream
    except av.FFmpegError as error:
        raise UserError(
            f"{video} cannot be read as a video ({error.strerror}). "
            "Pass a complete video file or a directory of photographs."
        ) from error


def _decode_candidates(video: Path, keyframes_only: bool) -> Iterator[_Candidate]:
    with _open_video_stream(video) as stream:
        stream.cctx.thread_type = "AUTO"
        frames = (
            frame
            for packet in stream.container.demux(stream)
            if packet.is_keyframe or not keyframes_only or not packet.size  # Empty ones flush.
            for frame in packet.decode()
        )
        for position, frame in enumerate(frames):
            gray = frame.reformat(THUMBNAIL_SIDE, THUMBNAIL_SIDE, "gray", interpolation="AREA")
            yield _Candidate(position, frame, gray.to_ndarray().astype(np.float32))


def _measure_sharpness(candidate: _Candidate) -> float:
    return float(ndimage.laplace(candidate.thumbnail).var())


def _convert_to_upright_image(frame: Any) -> Image.Image:
    """Applies the display rotation, which is counterclockwise in both PyAV and Pillow."""
    return frame.to_image().rotate(90 * round(frame.rotation / 90), expand=True)
