"""Cloud Storage and S3 emulators on loopback, with settings that keep every client on them."""

import contextlib
import json
import logging
import os
import socket

import fsspec
import pytest

BUCKET = "bucket"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def emulate_cloud_storage():
    """Yields the URL of an empty bucket, for this process and its subprocesses."""
    from gcp_storage_emulator.server import create_server

    port, options = find_free_port(), {"token": "anon"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        patch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # That client ignores the host.
        patch.setenv("FSSPEC_GS", json.dumps(options))
        patch.setitem(fsspec.config.conf, "gs", options)
        # The client cancels some requests, for each of which the server would print a traceback.
        patch.setattr("socketserver.BaseServer.handle_error", lambda *_: None)
        server = create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET)
        server.start()
        try:
            yield f"gs://{BUCKET}"
        finally:
            server.stop()


@contextlib.contextmanager
def emulate_s3():
    """Yields the URL of an empty bucket, for this process and its subprocesses."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    port = find_free_port()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        server.start()
        try:
            fsspec.filesystem("s3", skip_instance_cache=True).mkdir(BUCKET)
            yield f"s3://{BUCKET}"
        finally:
            server.stop()


EMULATORS = {"gs": emulate_cloud_storage, "s3": emulate_s3}
