import subprocess
import sys

import pytest

# A subprocess, because pytest intercepts logging and unraisable exceptions. The file size limit
# admits one array, so the save fails while other writes are pending.
SAVE_TO_FULL_DISK = """
import errno, pathlib, resource, sys, time, numpy as np
from nerfool_jax.storage.orbax_io import save_arrays

tree = {str(index): np.random.default_rng(index).random(5000) for index in range(150)}
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for _ in range(3):
    try:
        save_arrays(pathlib.Path(sys.argv[1]), tree)
    except OSError as error:
        print(errno.errorcode[error.errno])
time.sleep(0.5)
"""


@pytest.mark.slow
def test_save_arrays_on_full_disk_raises_without_tracebacks_or_files(tmp_path):
    command = [sys.executable, "-B", "-c", SAVE_TO_FULL_DISK, tmp_path / "arrays"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout.split() == ["EFBIG"] * 3
    assert "Traceback" not in process.stderr and "ERROR" not in process.stderr
    assert not list(tmp_path.iterdir())
