"""A run reads the images, the split and the training data that its config specifies."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import nerfool_jax as nj
from nerfool_jax.builders.inputs import open_scene
from nerfool_jax.cli.main import main
from tests.helpers import toy_trainable_model
from tests.helpers.commands import CUSTOM_MODEL_CONFIG, make_flags, run_expecting_error
from tests.helpers.synthetic import write_planar_scene

pytestmark = pytest.mark.usefixtures("optimized_code")


def train_toy_model(*settings, **options):
    config = nj.load_config(toy_trainable_model.__file__, make_flags("train.steps=2", *settings))
    return nj.run_training(config, **options)


def invert_image(file):
    Image.fromarray(255 - np.asarray(Image.open(file))).save(file)


@pytest.mark.parametrize(("edited_views", "epsilon"), [([1, 2, 3, 4], 8), (range(10), 32)])
@pytest.mark.slow
def test_edited_downscaled_images_are_loaded_unchanged(tmp_path, capsys, edited_views, epsilon):
    directory, rng = (
        write_planar_scene(tmp_path / "scene", size=(96, 128)),
        np.random.default_rng(0),
    )
    (directory / "images_2").mkdir()
    expected = []
    for view, file in enumerate(sorted((directory / "images").iterdir())):
        image = np.asarray(Image.open(file).reduce(2))
        signs = np.sign(ndimage.gaussian_filter(rng.normal(size=image.shape), (2, 2, 0)))
        expected.append(np.uint8((image + signs * epsilon * (view in edited_views)).clip(0, 255)))
        Image.fromarray(expected[-1]).save(directory / "images_2" / file.name)
    np.testing.assert_array_equal(nj.load_scene(directory, 2).images_uint8, expected)
    settings = f"scene.path={directory}", "scene.factor=2", f"output_dir={tmp_path / 'out'}"
    main(["render", "--config", CUSTOM_MODEL_CONFIG, *make_flags(*settings)])
    assert f"{directory}/images_2" in capsys.readouterr().err.replace("\n", "")


@pytest.mark.slow
def test_training_fingerprint_depends_on_data_contents_not_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cats/scene0", "cats/scene1"):
        write_planar_scene(tmp_path / name)
    for name in ("dogs", "moved_cats"):
        shutil.copytree("cats", name)
    invert_image(tmp_path / "dogs/scene1/images/005.png")
    cats, dogs, moved = (
        train_toy_model(f"train.data=(('{name}',1,1),)").folder
        for name in ("cats", "dogs", "moved_cats")
    )
    assert moved == cats != dogs


@pytest.mark.slow
def test_training_fingerprint_covers_images_past_the_64th(tmp_path):
    scene = write_planar_scene(tmp_path / "scene", views=80)
    settings = f"scene.path={scene}", "scene.factor=1", f"output_dir={tmp_path / 'run'}"
    train_toy_model(*settings)
    invert_image(scene / "images" / "079.png")
    with pytest.raises(nj.UserError, match=r"scene\.contents was"):
        train_toy_model(*settings)


def test_published_split_applies_to_renamed_scene(real_data_directory, tmp_path):
    (tmp_path / "my_fern").mkdir()
    for entry in (real_data_directory / "scenes" / "llff" / "fern").iterdir():
        (tmp_path / "my_fern" / entry.name).symlink_to(entry)
    config = nj.load_config("llff_mvsnerf", make_flags(f"scene.path={tmp_path}/my_fern"))
    assert open_scene(config.scene).test_views == (12, 13, 5, 19)


@pytest.mark.slow
def test_training_views_are_excluded_by_default_and_marked_if_chosen(
    planar_scene_directory, tmp_path, capsys
):
    splits = "scene.splits=(('wall',10,(0,3),(1,2,4,5,6,7,8,9)),)"
    train_toy_model(
        f"scene.path={planar_scene_directory}",
        "scene.factor=1",
        splits,
        f"output_dir={tmp_path / 'run'}",
    )
    copy = shutil.copytree(
        planar_scene_directory, tmp_path / "renamed_scene"
    )  # The copy's test views are 0 and 8.

    def render_views(name, *settings):
        settings += f"scene.path={copy}", "scene.size=(33,44)", f"output_dir={tmp_path / name}"
        overrides = make_flags(f"model.weights={tmp_path}/run/weights", *settings)
        main(["render", "--config", toy_trainable_model.__file__, *overrides])
        views = json.loads((tmp_path / name / "metrics.json").read_text())["views"]
        return {view["index"]: view.get("seen_in_training", False) for view in views}

    assert render_views("default") == {0: False}
    assert "trained on" not in capsys.readouterr().out
    assert render_views("explicit", "scene.targets=(3,8)") == {3: False, 8: True}
    assert "trained on the target views [8]" in capsys.readouterr().out
    assert "(trained on)" in (tmp_path / "explicit" / "report.html").read_text()
    with pytest.raises(SystemExit):
        render_views("none", "scene.splits=(('renamed_scene',10,(8,),(1,2,4,5)),)")
    assert "not trained on are (0, 3)" in capsys.readouterr().err


def test_source_list_with_test_view_is_rejected(planar_scene_directory, tmp_path, capsys):
    settings = f"scene.path={planar_scene_directory}", "scene.factor=1", f"output_dir={tmp_path}"
    overrides = make_flags(*settings, "scene.targets=0", "scene.sources=(1,2,3,8)")
    assert "test views [8]" in run_expecting_error(
        capsys, "render", "--config", CUSTOM_MODEL_CONFIG, *overrides
    )


@pytest.mark.parametrize("is_misordered", [False, True])
@pytest.mark.slow
def test_pose_check_failure_is_reported_with_scores(tmp_path, capsys, is_misordered):
    scene = write_planar_scene(tmp_path / "scene", views=20)
    for file in sorted((scene / "images").iterdir()) if is_misordered else ():
        file.rename(file.with_stem(str(int(file.stem))))
    settings = f"scene.path={scene}", "scene.factor=1", f"output_dir={tmp_path / 'out'}"
    main(["render", "--config", CUSTOM_MODEL_CONFIG, *make_flags(*settings)])
    stored = [(tmp_path / "out" / name).read_text() for name in ("metrics.json", "report.html")]
    assert {"DOUBTFUL" in text for text in (capsys.readouterr().out, *stored)} == {is_misordered}


@pytest.mark.parametrize("entry", ["{},", "[],", "0,"])
def test_oversized_transforms_file_is_rejected_before_parsing(tmp_path, entry):
    text = f'{{"frames": [{entry * 4_100_000}{{}}]}}'
    (tmp_path / "transforms.json").write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(nj.UserError, match="20,000"):
            nj.load_scene(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(text)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "weights", "view", "size"),
    [
        ("mvsnerf", "mvsnerf-v0.tar", 12, (64, 96)),
        ("ibrnet", "ibrnet-standin.pth", 8, (72, 96)),
    ],
)
@pytest.mark.slow
@pytest.mark.extended
def test_sample_count_preserves_psnr_of_trained_model(
    real_data_directory, name, weights, view, size
):
    settings = f"scene.path={real_data_directory}/scenes/llff/fern", f"scene.size={size}"
    config = nj.load_config(f"llff_{name}", make_flags(*settings)).scene
    scene, path, pixels = (
        open_scene(config),
        real_data_directory / "weights" / weights,
        np.s_[::3, ::3],
    )
    sources = scene.views(scene.nearest_sources(view, config.num_sources, config.source_norm))
    encoding, camera, scores = nj.encode(nj.load_model(path), sources), scene.camera(view), []
    for model in (nj.load_model(path), nj.load_model(path, samples=32)):
        render = nj.render_view(model, encoding, camera, camera.pixels()[pixels])
        scores.append(float(nj.psnr(render.rgb, scene.image(view)[pixels])))
    assert scores[1] == pytest.approx(scores[0], abs=0.3)


@pytest.mark.slow
def test_sample_count_preserves_optical_depth():
    scene = nj.load_scene("generated/0", size=(32, 48))
    sources, camera = scene.views(scene.nearest_sources(7, 3)), scene.camera(7)
    encoding = nj.encode(nj.load_model("mvsnerf/demo"), sources)
    rays = camera.rays(camera.pixels()[8::8, 8::8].reshape(-1, 2))
    trained, doubled = (
        nj.load_model("mvsnerf/demo", samples=count).render_rays(encoding, rays).thickness
        for count in (48, 96)
    )
    assert doubled.mean() == pytest.approx(float(trained.mean()), rel=0.05)


@pytest.mark.slow
def test_export_preserves_settings_passed_as_pytorch_flags(tmp_path):
    model = nj.load_model("mvsnerf/demo")
    model = model.replace(network=replace(model.network, planes=128))
    assert nj.export_model(model, tmp_path / "model.pth") == ["--N_samples 48", "--pad 2"]
    restored = nj.load_model(tmp_path / "model.pth")
    assert restored.network == model.network
    jax.tree.map(np.testing.assert_array_equal, restored.params, model.params)


@pytest.mark.slow
def test_custom_model_fingerprint_depends_on_code_not_comments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = Path(CUSTOM_MODEL_CONFIG).read_text().replace("rgb=(", "rgb=GAIN * (") + "GAIN = 1.0\n"
    variants = [
        source,
        source.replace("        depths =", "        # A comment.\n        depths ="),
        source.replace("GAIN = 1.0", "GAIN = 0.5"),
        source.replace("(0, -2)", "(0, -3)"),
    ]
    directories, overrides = (
        [],
        make_flags("scene.path=generated/0", "scene.factor=18", "scene.targets=7"),
    )
    for index, variant in enumerate(variants):
        Path(f"model{index}.py").write_text(variant)
        directories.append(
            nj.run_job("render", nj.load_config(f"model{index}.py", overrides)).folder
        )
    assert directories[0] == directories[1] and len(set(directories)) == 3
