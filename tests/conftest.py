"""Global test settings and the shared fixtures."""

# ruff: noqa: E402

import gc
import os
import subprocess
import sys
from functools import wraps
from importlib.util import find_spec
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from tests.helpers.shape_checks import install_shape_checks

install_shape_checks("nerfool_jax")  # Must precede the first import of the package.

import nerfool_jax as nj
from examples.own_model import load
from nerfool_jax.runtime.profile import make_device_profile, use_profile
from nerfool_jax.scenes.formats import colmap
from tests.helpers.synthetic import write_lpips_weights, write_planar_scene
from tests.helpers.training_processes import COMMAND
from tests.helpers.writers import generate_capture

# Most tests run a program once on a tiny input, so unoptimized code halves their time.
# A worker inherits the flag. Repeating it would change the keys of the compilation cache.
if "xla_backend_optimization_level" not in (xla_flags := os.environ.get("XLA_FLAGS", "")):
    os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {xla_flags}"
# Two CPU devices, so that sharding is tested on every machine.
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_matmul_precision", "highest")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")
gc.set_threshold(
    100_000
)  # Tracing allocates many long-lived objects, which each collection visits.


def pytest_sessionfinish():
    gc.freeze()  # The final collections would spend seconds on JAX's caches.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m "not slow"` replaces the default `-m`, so it must exclude the extended tests too."""
    for item in items:
        if item.get_closest_marker("extended"):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory, pytestconfig):
    """Redirects NERFOOL_CACHE, and makes downloads fail with an invalid NERFOOL_MIRROR.

    Compiled programs persist in pytest's cache, which `--cache-clear` empties.
    """
    compilation_cache = {
        "jax_compilation_cache_dir": str(pytestconfig.cache.mkdir("jax")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in compilation_cache.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))  # For subprocesses.
        patch.setenv("NERFOOL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NERFOOL_MIRROR", "nowhere")
        nj.configure()
        yield


@pytest.fixture(scope="session", autouse=True)
def skip_without_pycolmap():
    with pytest.MonkeyPatch.context() as patch:
        if not find_spec("pycolmap"):
            skip = wraps(colmap.import_pycolmap)(
                lambda: pytest.skip("requires pycolmap, which requires Python 3.14")
            )
            patch.setattr(colmap, "import_pycolmap", skip)
        yield


@pytest.fixture(scope="module")
def optimized_code():
    """Compiles renders, attacks and train steps with the options that users get."""
    with use_profile(make_device_profile(jax.local_devices()[0])):
        yield


@pytest.fixture
def start_process():
    """Returns a function that runs the CLI in a subprocess with `device_count` CPU devices."""
    processes = []

    def start_process(argv, device_count=1, code=COMMAND):
        variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
        variables["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
        command, root = [sys.executable, "-c", code, *argv], Path(__file__).parents[1]
        processes.append(subprocess.Popen(command, cwd=root, env=os.environ | variables))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()


@pytest.fixture
def lpips_in_cache(tmp_path_factory, monkeypatch):
    """The paths of seeded LPIPS weights, written where the published ones are cached."""
    cache = tmp_path_factory.mktemp("lpips")
    monkeypatch.setenv("NERFOOL_CACHE", str(cache))
    return write_lpips_weights(cache / "published" / "lpips")


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real scenes and weights. Skips the test if it is not configured."""
    directory = os.environ.get("NERFOOL_TEST_DATA")
    if not directory:
        pytest.skip("needs real scenes and weights: set NERFOOL_TEST_DATA (docs/development.md)")
    return Path(directory)


@pytest.fixture(scope="session")
def planar_scene_directory(tmp_path_factory):
    """An LLFF capture of a textured plane: 10 views of 48x36, with test views 0 and 8."""
    return write_planar_scene(tmp_path_factory.mktemp("scenes") / "wall")


@pytest.fixture(scope="session")
def planar_scene(planar_scene_directory):
    return nj.load_scene(planar_scene_directory, factor=1)


@pytest.fixture(scope="session")
def stereo_model():
    """The plane-sweep stereo model of examples/own_model.py, which compiles in a second."""
    return load()


@pytest.fixture(scope="session")
def synthetic_capture():
    return generate_capture()
