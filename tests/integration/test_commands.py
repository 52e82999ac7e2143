"""The commands, run through the CLI with a model that compiles quickly."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import imageio.v3 as iio
import jax
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.config import iterate_fields
from nerfool_jax.runtime.listener import Listener
from tests.helpers.commands import CUSTOM_MODEL_CONFIG, make_flags, run_expecting_error
from tests.helpers.synthetic import FIXTURES, write_case

ROOT = Path(__file__).parents[2]


@pytest.fixture
def scene_flags(planar_scene_directory, tmp_path):
    output_directory = tmp_path / "out"
    return make_flags(
        f"scene.path={planar_scene_directory}",
        "scene.factor=1",
        "attack.steps=5",
        f"output_dir={output_directory}",
    )


def test_attack_writes_documented_files(scene_flags, tmp_path, planar_scene, stereo_model, capsys):
    main(
        ["attack", "--config", CUSTOM_MODEL_CONFIG, *scene_flags, "--config.attack.epsilon", "6.5"]
    )
    output_directory = tmp_path / "out"
    metrics, config = (
        json.loads((output_directory / name).read_text())
        for name in ("metrics.json", "config.json")
    )
    assert metrics["format_version"] == 1 and [view["index"] for view in metrics["views"]] == [0, 8]
    assert metrics["mean"]["attacked"]["psnr"] < metrics["mean"]["clean"]["psnr"]
    seconds = metrics["seconds"]
    assert 0 < seconds["attack"] + seconds["render"] + seconds["compile"] <= seconds["total"]
    assert config["attack"]["epsilon"] == 6.5 and config["scene"]["targets"] == [0, 8]
    assert "jax" in config["versions"] and config["device"]["platform"]
    assert f"{metrics['mean']['attacked']['psnr']:.2f}" in capsys.readouterr().out

    view, directory = metrics["views"][1], output_directory / "views" / "008"
    saved_sources = np.stack(
        [iio.imread(directory / "sources" / f"{i:03d}.png") for i in view["sources"]]
    )
    clean = planar_scene.views(view["sources"])
    assert np.abs(saved_sources - np.round(clean.images * 255)).max() == 6
    expected = nj.render_view(
        stereo_model, clean.replace(images=saved_sources / np.float32(255)), planar_scene.camera(8)
    )
    saved = np.load(directory / "attacked.npz")
    assert saved["rgb"].dtype == saved["depth"].dtype == np.float32
    np.testing.assert_allclose(saved["rgb"], expected.rgb, atol=1e-4)
    np.testing.assert_allclose(
        iio.imread(directory / "attacked.png") / 255, expected.rgb, atol=0.0021
    )
    error = np.mean((saved["rgb"] - planar_scene.image(8)) ** 2)
    assert view["attacked"]["psnr"] == pytest.approx(-10 * np.log10(error), abs=1e-3)
    assert (output_directory / "report.html").read_text().count("data:image/jpeg") == 2 * (
        5 + 2 * 4
    )


def test_render_writes_clean_results_with_stride_and_crop(scene_flags, tmp_path, planar_scene):
    main(
        [
            "render",
            "--config",
            CUSTOM_MODEL_CONFIG,
            *scene_flags,
            *make_flags("scene.targets=3", "stride=2", "crop=0.1"),
        ]
    )
    directory = tmp_path / "out" / "views" / "003"
    assert {file.name for file in directory.iterdir()} == {"clean.png", "clean.npz", "view.json"}
    error = (np.load(directory / "clean.npz")["rgb"] - planar_scene.image(3)[::2, ::2])[1:-1, 2:-2]
    mean = json.loads((tmp_path / "out" / "metrics.json").read_text())["mean"]
    assert list(mean) == ["clean"]
    assert mean["clean"]["psnr"] == pytest.approx(-10 * np.log10(np.mean(error**2)), abs=1e-3)
    margin = json.loads((tmp_path / "out" / "metrics.json").read_text())["psnr_margin"]["clean"]
    squares = (error**2).mean(axis=-1)
    relative_error = squares.std(ddof=1) / squares.mean() * np.sqrt(0.75 / squares.size)
    assert margin == pytest.approx(1.96 * 4.343 * relative_error, rel=1e-3)
    assert f"&plusmn;{margin:.2f}" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.slow
def test_interrupted_attack_resumes_to_same_result(scene_flags, tmp_path):
    class InterruptingListener(Listener):
        def __init__(self, task_prefix):
            self.task_prefix = task_prefix

        def task(self, name, done, total):
            if name.startswith(self.task_prefix):
                raise KeyboardInterrupt

    config = nj.load_config(CUSTOM_MODEL_CONFIG, scene_flags)
    with pytest.raises(KeyboardInterrupt):
        nj.run_job("attack", config, listener=InterruptingListener("View 8: attacked"))
    assert [path.name for path in (tmp_path / "out" / "views").iterdir()] == ["000"]
    resumed = nj.run_job("attack", config, listener=InterruptingListener("View 0"))
    uninterrupted = nj.run_job("attack", config, overwrite=True)
    tolerance = 0 if jax.default_backend() == "cpu" else 0.2  # GPU reductions are nondeterministic.
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=0, atol=tolerance),
        resumed.metrics["views"],
        uninterrupted.metrics["views"],
    )


@pytest.mark.slow
def test_different_run_requires_overwrite_which_keeps_user_files(scene_flags, tmp_path, capsys):
    command, output_directory = (
        ["attack", "--config", CUSTOM_MODEL_CONFIG, *scene_flags],
        tmp_path / "out",
    )
    main(command)
    (output_directory / "notes.txt").write_text("user notes")
    changed = [*command, *make_flags("attack.epsilon=4", "scene.targets=8")]
    assert "--overwrite" in run_expecting_error(capsys, *changed)
    run_expecting_error(capsys, *changed, "--overwrite", "--config.scene.num_sources=50")
    assert (output_directory / "views" / "000" / "attacked.png").exists()
    main([*changed, "--overwrite"])
    assert (
        not (output_directory / "views" / "000").exists()
        and (output_directory / "notes.txt").read_text() == "user notes"
    )

    (output_directory / "config.json").write_text('{"someone": "else"}')
    assert "not from a run of this program" in run_expecting_error(capsys, *changed, "--overwrite")


@pytest.mark.slow
def test_fingerprint_changes_with_image_contents(
    scene_flags, planar_scene_directory, tmp_path, capsys
):
    scene = shutil.copytree(planar_scene_directory, tmp_path / "<b>&scene")
    command = [
        "render",
        "--config",
        CUSTOM_MODEL_CONFIG,
        *scene_flags,
        f"--config.scene.path={scene}",
    ]
    main(command)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;&amp;scene" in page and "<b>" not in page
    shutil.copy(scene / "images" / "001.png", scene / "images" / "008.png")
    assert "scene.contents" in run_expecting_error(capsys, *command)


@pytest.mark.slow
def test_default_output_directory_depends_on_config(scene_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs = [
        nj.load_config(CUSTOM_MODEL_CONFIG, [*scene_flags[:-1], f"--config.scene.targets={t}"])
        for t in (0, 8, 0)
    ]
    first, second, repeated = (nj.run_job("render", config).folder for config in configs)
    assert first == repeated != second and first.parent == Path("results")


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("attack.epsilom=4", "Did you mean attack.epsilon"),
        ("epsilon=4", "Did you mean attack.epsilon"),
        ("attack.epsilon=-1", "attack.epsilon must be from 0"),
        ("attack.epsilon=nan", "attack.epsilon must be from 0"),
        ("attack.steps=many", "attack.steps"),
        ("attack.surface=pixels", "attack.surface must be"),
        ("metrics=('fid',)", "metrics must be"),
        ("scene.targets=(0,10)", "view 10 is out of range"),
        ("scene.targets=(0,", "scene.targets"),
        ("scene.num_sources=9", "scene.num_sources is 9"),
        ("scene.path={tmp}/missing", "does not exist"),
        ("scene.path={tmp}/empty", "is empty"),
        ("scene.path={tmp}/short", "has 10 poses, but images/ has 9"),
        ("scene.path={tmp}/nan", "non-finite"),
        ("scene.size=(72,96)", "would upscale"),
        ("scene.factor=4", "each side must be"),
        ("stride=5", "SSIM's window"),
        ("model.weights={tmp}/truncated.pth", "truncated"),
        ("model.weights={tmp}/nan/images/000.png", "not a PyTorch checkpoint"),
        (f"model.weights={FIXTURES}/zip.pth", "no weights of a known model"),
        ("model.loader=print", "model.loader"),
    ],
)
def test_invalid_setting_fails_with_short_message(
    flag, expected_message, scene_flags, planar_scene_directory, tmp_path, capsys
):
    (tmp_path / "empty").mkdir()
    (shutil.copytree(planar_scene_directory, tmp_path / "short") / "images" / "004.png").unlink()
    poses = shutil.copytree(planar_scene_directory, tmp_path / "nan") / "poses_bounds.npy"
    np.save(poses, np.load(poses) * np.nan)
    (tmp_path / "truncated.pth").write_bytes((FIXTURES / "zip.pth").read_bytes()[:999])
    argv = [
        "attack",
        "--config",
        "llff_ibrnet",
        *scene_flags,
        f"--config.{flag.format(tmp=tmp_path)}",
    ]
    assert expected_message in run_expecting_error(capsys, *argv)
    assert not (tmp_path / "out").exists()


def test_invalid_config_name_or_file_fails_with_short_message(tmp_path, capsys):
    assert "llff_ibrnet" in run_expecting_error(capsys, "attack", "--config", "llff_ibrnte")
    assert ":paper" in run_expecting_error(capsys, "attack", "--config", "llff_ibrnet:papr")
    assert "--config" in run_expecting_error(capsys, "attack")
    assert "overwrit" in run_expecting_error(
        capsys, "attack", "--config", "llff_ibrnet", "--overwrit"
    )
    file = tmp_path / "custom.py"
    file.write_text("def get_config():\n    return {'attack': {'epsilom': 3}}")
    assert "attack.epsilom" in run_expecting_error(capsys, "attack", "--config", str(file))
    file.write_text("def get_config():\n    return 1 / 0")
    assert "line 2" in run_expecting_error(capsys, "attack", "--config", str(file))


@pytest.mark.parametrize(
    ("name", "flag", "expected_message"),
    [
        ("mvsnerf", "scene.num_sources=4", "exactly 3 source views"),
        ("ibrnet", "model.pad=4", "no pad"),
        ("gnt_fine", "attack.components=True", "GNT gives no density"),
    ],
)
@pytest.mark.slow
def test_setting_unsupported_by_model_fails_before_writing_output(
    name, flag, expected_message, scene_flags, tmp_path, capsys
):
    weights = f"model.weights={write_case(name, tmp_path).model.weights}"
    assert expected_message in run_expecting_error(
        capsys,
        "attack",
        "--config",
        f"llff_{name.partition('_')[0]}",
        *scene_flags,
        *make_flags(weights, flag),
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_non_finite_loss_stops_attack_command(scene_flags, tmp_path, capsys):
    config = tmp_path / "broken.py"
    config.write_text(
        Path(CUSTOM_MODEL_CONFIG).read_text().replace("jnp.float32(2000)", "jnp.float32('inf')")
    )
    with pytest.raises(SystemExit, match="2"):
        main(["attack", "--config", str(config), *scene_flags])
    assert "not finite" in capsys.readouterr().err
    assert not (tmp_path / "out" / "metrics.json").exists()


def test_help_lists_every_field_without_importing_jax():
    code = "import sys, runpy; sys.modules['jax'] = None; "
    code += "runpy.run_module('nerfool_jax.attack', run_name='__main__')"
    text = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True)
    assert all(f"--config.{name}=" in text for name, _, _ in iterate_fields())
