"""GIF and MP4 output."""

import errno
import importlib.util

import imageio.v3 as iio
import numpy as np
import pytest

from nerfool_jax.errors import UserError
from nerfool_jax.visualization.video import check_video_encoder, write_video
from tests.helpers.disks import full_disk

COLORS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200)], np.uint8)
FRAMES = np.tile(COLORS[:, None, None], (1, 18, 22, 1))


@pytest.mark.parametrize("name", ["video.gif", "video.mp4"])
@pytest.mark.slow
def test_write_video_round_trips_frames_from_an_iterator(name, tmp_path):
    write_video(tmp_path / name, iter(FRAMES), 5)
    np.testing.assert_allclose(np.array(list(iio.imiter(tmp_path / name)), int), FRAMES, atol=4)


def test_write_video_gif_loops_at_frame_rate(tmp_path):
    write_video(tmp_path / "video.gif", FRAMES, 5)
    metadata = iio.immeta(tmp_path / "video.gif")
    assert (metadata["duration"], metadata["loop"]) == (200, 0)


@pytest.mark.slow
def test_write_video_mp4_sets_frame_rate_pixel_format_and_crf(tmp_path):
    file = tmp_path / "video.mp4"
    write_video(file, FRAMES, 5)
    metadata = iio.immeta(file, plugin="pyav")
    assert (metadata["fps"], metadata["video_format"]) == (5, "yuv420p")
    assert b"crf=18.0" in file.read_bytes()  # x264 embeds its settings in the stream.


@pytest.mark.parametrize("name", ["video.gif", "video.mp4"])
@pytest.mark.slow
def test_write_video_names_file_on_full_disk(name, tmp_path):
    with pytest.raises(OSError) as error, full_disk(50):
        write_video(tmp_path / name, FRAMES, 5)
    assert (error.value.errno, error.value.filename) == (errno.EFBIG, str(tmp_path / name))
    assert not list(tmp_path.iterdir())


def test_check_video_encoder_requires_pyav_only_for_mp4(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    check_video_encoder("gif")
    with pytest.raises(UserError, match="pip install av"):
        check_video_encoder("mp4")
