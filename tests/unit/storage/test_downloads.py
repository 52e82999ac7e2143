"""Downloads of published scenes and weights, from a local HTTP server."""

import io
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest

import nerfool_jax as nj
from tests.helpers.commands import run_expecting_error
from tests.helpers.disks import full_disk
from tests.helpers.synthetic import write_case
from tests.helpers.writers import generate_capture, write_deepvoxels


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/api/"):  # huggingface_hub's own metadata, not a download.
                return self.send_error(404)
            server.requests.append(self.path)
            server.headers.append(self.headers)
            if server.error_statuses:
                return self.send_head(server.error_statuses.pop(), {"Retry-After": 0}, 0)
            if self.path not in server.files:
                return self.send_error(404)
            data, headers = server.files[self.path], {}
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * server.supports_ranges
            if start:
                headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            self.send_head(
                206 if start else 200, headers, len(data) - start + server.missing_byte_count
            )
            self.wfile.write(
                data[start : server.truncation_offsets.pop() if server.truncation_offsets else None]
            )

        def do_HEAD(self):
            headers = {"ETag": '"abc"', "X-Repo-Commit": "0" * 40}
            self.send_head(200, headers, len(server.files[self.path]))

        def send_head(self, status, headers, length):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": length}).items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.missing_byte_count = {}, [], 0
    server.headers, server.error_statuses, server.truncation_offsets, server.supports_ranges = (
        [],
        [],
        [],
        True,
    )
    monkeypatch.setattr("random.uniform", lambda *_: 0)  # gdown's delay between retries.
    server.published = tmp_path / "cache" / "published"
    monkeypatch.setenv("NERFOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NERFOOL_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def make_zip(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return data.getvalue()


@pytest.fixture
def fern_archive(planar_scene_directory):
    files = (file for file in planar_scene_directory.rglob("*") if file.is_file())
    return make_zip(
        {f"fern/{file.relative_to(planar_scene_directory)}": file.read_bytes() for file in files}
    )


@pytest.mark.slow
def test_download_of_default_scene_and_weights_is_cached(server, fern_archive, tmp_path):
    weights = Path(write_case("ibrnet", tmp_path).model.weights).read_bytes()
    server.files["/llff/fern.zip"] = fern_archive
    server.files["/ibrnet/released.zip"] = make_zip({"pretrained/model_255000.pth": weights})
    config = nj.load_config("llff_ibrnet")
    for _ in range(2):
        assert len(nj.load_scene(config.scene.path, factor=1)) == 10
        assert type(nj.load_model(config.model.weights).network).__name__ == "IBRNet"
    assert server.requests == list(server.files)


@pytest.mark.slow
def test_download_is_shared_by_deepvoxels_scenes(server, tmp_path):
    for name in ("vase", "cube"):
        write_deepvoxels(tmp_path / "all" / "test" / name, generate_capture())
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all")
    server.files["/deepvoxels/all.zip"] = Path(archive).read_bytes()
    for name, depth_extent in (("vase", 1.6), ("cube", 2)):
        scene = nj.load_scene(f"deepvoxels/{name}", factor=1)
        near, far = scene.bounds[0]
        assert (scene.name, len(scene), far - near) == (name, 20, pytest.approx(depth_extent))
    assert len(server.requests) == 1


@pytest.mark.slow
def test_download_of_unzipped_checkpoint_loads(server, tmp_path):
    server.files["/gnt/fern.pth"] = Path(
        write_case("gnt_fine", tmp_path).model.weights
    ).read_bytes()
    assert nj.load_model("gnt/fern").network.width == 32


def test_download_error_gives_working_manual_instructions(server, fern_archive):
    with pytest.raises(
        nj.UserError, match=r"404\)\.\nFetch http.*/fern\.zip by hand"
    ) as error_info:
        nj.load_scene("llff/fern")
    Path(str(error_info.value).rpartition("save it as ")[2]).write_bytes(fern_archive)
    assert nj.load_scene("llff/fern", factor=1).name == "fern"
    shutil.rmtree(server.published / "llff" / "fern")  # The cached archive is extracted again.
    assert len(nj.load_scene("llff/fern", factor=1)) == 10 and len(server.requests) == 1


@pytest.mark.parametrize(
    ("body", "missing_byte_count", "cause"),
    [
        (b"<html>Quota exceeded</html>", 0, "not a readable zip"),
        (make_zip({"other.txt": ""}), 0, "contains no poses_bounds"),
        (make_zip({"poses_bounds.npy": "", "../../escaped": ""}), 0, "outside its root"),
        (make_zip({"poses_bounds.npy": "", "/escaped": ""}), 0, "outside its root"),
        (make_zip({"poses_bounds.npy": ""}), 100, "Could not download"),
    ],
    ids=["html", "missing_member", "parent", "absolute", "truncated"],
)
def test_download_of_invalid_archive_is_not_cached(
    server, tmp_path, body, missing_byte_count, cause
):
    server.files["/llff/fern.zip"], server.missing_byte_count = body, missing_byte_count
    with pytest.raises(nj.UserError, match=cause):
        nj.load_scene("llff/fern")
    assert not list(tmp_path.rglob("fern*")) and not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(("name", "cause"), [("gnt", "not a PyTorch"), ("mvsnerf", "checksum")])
def test_download_of_html_is_not_cached_as_checkpoint(server, name, cause):
    server.files[f"/{name}/released.pth"] = b"<html>"
    with pytest.raises(nj.UserError, match=cause):
        nj.load_model(f"{name}/released")
    assert not list(server.published.rglob("*.pth"))


def test_download_to_full_disk_raises_os_error(server, fern_archive):
    server.files["/llff/fern.zip"], archive = fern_archive, server.published / "llff" / "fern.zip"
    for expected_files in ([], [archive]):  # During download, then during extraction.
        with pytest.raises(OSError, match=r"too large: .*published/llff/fern"), full_disk(500):
            nj.load_scene("llff/fern")
        assert list(archive.parent.glob("fern*")) == expected_files
        archive.write_bytes(fern_archive)
    assert len(nj.load_scene("llff/fern", factor=1)) == 10


@pytest.fixture
def large_archive(fern_archive):
    """The archive padded to several gdown chunks. Zip readers ignore leading bytes."""
    return bytes(3 * 2**20) + fern_archive


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_transfer_is_resumed_or_restarted(server, large_archive, supports_ranges):
    server.files["/llff/fern.zip"], server.supports_ranges = large_archive, supports_ranges
    server.truncation_offsets = [len(large_archive) * 95 // 100]
    assert len(nj.load_scene("llff/fern", factor=1)) == 10
    assert int(server.headers[1]["Range"][6:-1]) > 0.8 * len(large_archive)


def test_failed_transfer_is_resumed_by_the_next_command(server, large_archive):
    server.files["/llff/fern.zip"], server.truncation_offsets = large_archive, [2**21] * 4
    with pytest.raises(nj.UserError, match="Could not download"):
        nj.load_scene("llff/fern", factor=1)
    assert len(nj.load_scene("llff/fern", factor=1)) == 10
    assert server.headers[-1]["Range"] == f"bytes={2**21}-"


def test_rate_limit_is_retried_and_mirror_receives_no_token(server, fern_archive, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    server.files["/llff/fern.zip"], server.error_statuses = fern_archive, [503, 429]
    assert len(nj.load_scene("llff/fern", factor=1)) == 10
    assert len(server.headers) == 3 and "secret" not in str([h.items() for h in server.headers])


@pytest.mark.slow
def test_hub_download_sends_the_token_and_retries(server, fern_archive, tmp_path):
    server.files["/datasets/nerfbaselines/nerfbaselines-data/resolve/main/llff/fern.zip"] = (
        fern_archive
    )
    server.error_statuses, endpoint = [429], os.environ["NERFOOL_MIRROR"]
    variables = {"NERFOOL_MIRROR": "", "HF_ENDPOINT": endpoint, "HF_TOKEN": "secret"}
    variables |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_ETAG_TIMEOUT": "10"}
    code = "import nerfool_jax as nj; print(len(nj.load_scene('llff/fern', 1)))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables) == b"10\n"
    )
    assert [headers["Authorization"] for headers in server.headers] == ["Bearer secret"] * 2


def test_drive_quota_message_is_shown(server, monkeypatch):
    page = '<p class="uc-error-subcaption">Too many users have downloaded this file recently.</p>'
    response = Mock(text=page, headers={"Content-Type": "text/html"}, url="", ok=True)
    monkeypatch.setattr("requests.Session.get", lambda *_, **__: response)
    monkeypatch.delenv("NERFOOL_MIRROR")
    with pytest.raises(nj.UserError, match="Too many users have downloaded this file recently"):
        nj.load_model("gnt/released")


def test_concurrent_downloads_fetch_once(server, large_archive):
    server.files["/llff/fern.zip"] = large_archive
    with ThreadPoolExecutor() as executor:
        scenes = executor.map(nj.load_scene, ["llff/fern"] * 4, [1] * 4)
    assert list(map(len, scenes)) == [10] * 4 and len(server.requests) == 1


def test_offline_command_lists_every_missing_file(server, capsys):
    message = run_expecting_error(capsys, "attack", "--config", "llff_ibrnet")
    for name in ("llff/fern.zip", "ibrnet/released.zip", "vgg16.safetensors", "linear.zip"):
        assert message.count(name) == 2  # Its URL, and its path in the cache.
