from pathlib import Path
from types import SimpleNamespace

import pytest

import nerfool_jax as nj
from nerfool_jax.storage.paths import parse_local_path, parse_path
from nerfool_jax.storage.remote import list_objects
from tests.helpers.commands import CUSTOM_MODEL_CONFIG, run_expecting_error


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("runs/a:b", Path("runs/a:b")),
        ("~/run", Path.home() / "run"),
        ("file:///data/my%20run", Path("/data/my run")),
        (Path("file:///data/run"), Path("/data/run")),
    ],
)
def test_local_locations_become_paths(location, expected):
    assert parse_path(location, "field") == parse_local_path(location, "field") == expected


@pytest.mark.parametrize(
    "location",
    [
        *("ftp://host/run", "memory://run", "file://relative/run", "gs://", "gs:///run"),
        *("gs://bucket/run[1]", "s3://bucket/*", "gs://bucket/a::b", "s3://bucket/../other"),
        *("gs://bucket//run", Path("gs://bucket/run")),
    ],
)
def test_unsupported_urls_are_rejected(location):
    with pytest.raises(nj.UserError, match=r"^field: .* must "):
        parse_path(location, "field")


@pytest.mark.parametrize("name", ["../outside", "/etc/file", "a\\..\\..\\outside"])
def test_object_names_cannot_leave_the_directory(name):
    file_system = SimpleNamespace(find=lambda root, detail: {f"{root}/{name}": {"type": "file"}})
    with pytest.raises(OSError, match="is not a path"):
        list_objects(SimpleNamespace(path="bucket/data", fs=file_system))


@pytest.mark.parametrize("command", ["render", "attack", "audit", "video", "reproduce"])
def test_other_commands_reject_a_remote_output_directory(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = ["--config", CUSTOM_MODEL_CONFIG, "--config.output_dir=gs://bucket/run"]
    flags = ["--output-dir=gs://bucket/run"] if command == "reproduce" else flags
    assert "needs a local path" in run_expecting_error(capsys, command, *flags)
    assert not list(tmp_path.iterdir())
