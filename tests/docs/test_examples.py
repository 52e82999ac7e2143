"""Runs the manual's Python blocks and the examples, on small inputs instead of downloads."""

import json
import re
import runpy
from pathlib import Path

import chex
import nbclient
import nbformat
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.scenes.formats import FORMATS
from tests.docs.parsing import (
    EXAMPLES,
    PAGES,
    ROOT,
    extract_commands,
    extract_python_blocks,
    read_text,
    select_files,
)
from tests.helpers.commands import CUSTOM_MODEL_CONFIG
from tests.helpers.markers import mark_extended

CONFIG_EXAMPLES = select_files(EXAMPLES, extract_commands)
SCRIPT_EXAMPLES = [path for path in EXAMPLES if path not in CONFIG_EXAMPLES]


@pytest.fixture
def small_inputs(monkeypatch, planar_scene, stereo_model):
    """Replaces every scene and model that the public loaders would download."""
    monkeypatch.setattr(nj, "load_scene", lambda *_, **__: planar_scene)
    monkeypatch.setattr(nj, "load_model", lambda _: stereo_model)


def check_python_api_page(namespace):
    assert nj.psnr(namespace["attacked"].rgb, namespace["clean"].rgb) < 35
    losses = namespace["attack"].losses
    assert losses[-9:].mean() > losses[0]
    chex.assert_equal_shape([namespace["sensitivity"], namespace["sources"].images])
    assert np.isfinite(namespace["sensitivity"]).all() and namespace["sensitivity"].any()


def check_scenes_page(namespace):
    np.testing.assert_allclose(namespace["scene"].image(8), namespace["images"][8] / 255, atol=1e-6)
    chex.assert_shape(namespace["sources"].images, (4, *namespace["images"].shape[1:]))
    assert FORMATS["csv"] is namespace["FORMATS"]["csv"]


def check_studies_page(namespace):
    mean_psnr = namespace["mean_psnr"]
    assert len(mean_psnr) == 4 and mean_psnr[8].mean() < mean_psnr[4].mean()
    assert list(Path("results/tensorboard").rglob("events.*"))


# A page with Python blocks fails below until it has an entry here.
PAGE_CHECKS = {
    "python-api.md": check_python_api_page,
    "scenes.md": check_scenes_page,
    "studies.md": check_studies_page,
}


@pytest.mark.slow
@pytest.mark.usefixtures("small_inputs")
@pytest.mark.parametrize(
    "page", select_files(PAGES, extract_python_blocks), ids=lambda path: path.name
)
def test_python_blocks_run(page, synthetic_capture, planar_scene_directory, monkeypatch, tmp_path):
    settings = {"scene": {"path": planar_scene_directory, "factor": 1, "targets": [8]}}
    config = nj.load_config(CUSTOM_MODEL_CONFIG, settings | {"attack.steps": 4})
    monkeypatch.setattr(nj, "load_config", lambda _, overrides: config.replace(overrides))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(FORMATS, "csv", FORMATS["llff"])  # Removes the page's format on teardown.
    namespace = {
        "nj": nj,
        "images": np.asarray(synthetic_capture.images),
        "camera_to_world": synthetic_capture.poses,
        "focal": synthetic_capture.intrinsics[0, 0],
    }
    for block in extract_python_blocks(read_text(page)):
        exec(block, namespace)
    PAGE_CHECKS[page.name](namespace)


@pytest.mark.slow
@pytest.mark.usefixtures("small_inputs")
@pytest.mark.parametrize("example", SCRIPT_EXAMPLES, ids=lambda path: path.name)
def test_script_example_lowers_psnr(example, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [example.name, "scene", "weights", "8", "5"])
    runpy.run_path(str(example), run_name="__main__")
    clean_psnr, attacked_psnr = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert attacked_psnr < clean_psnr


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    mark_extended(CONFIG_EXAMPLES, ROOT / "examples/own_parts.py", ROOT / "examples/own_loss.py"),
    ids=lambda path: path.name,
)
def test_config_example_runs_its_first_command(example, tmp_path, monkeypatch):
    if "import torch" in read_text(example):
        pytest.importorskip("torch", reason="requires the extra [torch]")
    monkeypatch.chdir(ROOT)
    overrides = {
        "scene.size": "48,64",
        "scene.targets": 7,
        "attack.steps": 8,
        "attack.rays": 128,
        "output_dir": tmp_path,
    }
    command = extract_commands(read_text(example))[0]
    main([*command, *(f"--config.{name}={value}" for name, value in overrides.items())])
    mean = json.loads(read_text(tmp_path / "metrics.json"))["mean"]
    assert mean["attacked"]["psnr"] < mean["clean"]["psnr"]


@pytest.mark.slow
def test_tutorial_notebook_runs_and_displays_images():
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/tutorial.ipynb", 4), cwd=ROOT)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text", "") for output in outputs)
    clean, attacked, defended = map(float, re.findall(r"PSNR: ([\d.]+)", text))
    assert attacked < defended < clean
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 5
