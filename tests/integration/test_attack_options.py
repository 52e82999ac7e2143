"""The attack command's scopes, threat models, objectives and defenses, checked on its output."""

import json
import shlex
import shutil
from unittest import mock

import imageio.v3 as iio
import numpy as np
import pytest
from PIL import Image

import nerfool_jax as nj
from nerfool_jax.builders import attack_assets
from nerfool_jax.cli.main import main
from nerfool_jax.config import Config, replace_fields
from nerfool_jax.config.command_line import format_command_line
from nerfool_jax.scenes.image_io import read_rgba_image
from tests.helpers import toy_density_model
from tests.helpers.commands import (
    CUSTOM_MODEL_CONFIG,
    TaskRecorder,
    make_flags,
    run_expecting_error,
)
from tests.helpers.markers import mark_extended
from tests.helpers.synthetic import FIXTURES


@pytest.fixture
def make_argv(planar_scene_directory, tmp_path):
    """Returns a function that builds the flags of a toy run in `tmp_path / name`."""

    def make_argv(name, *settings):
        base_settings = (
            f"scene.path={planar_scene_directory}",
            "scene.factor=1",
            f"output_dir={tmp_path / name}",
        )
        return ["--config", toy_density_model.__file__, *make_flags(*base_settings, *settings)]

    return make_argv


@pytest.fixture
def run_attack_job(make_argv):
    def run_attack_job(name, *settings, **options):
        _, file, *overrides = make_argv(name, *settings)
        return nj.run_job("attack", nj.load_config(file, overrides), **options)

    return run_attack_job


def read_perturbation(planar_scene, result, directory="views/008"):
    """Returns the last view's saved sources minus the clean ones, in 8-bit levels."""
    source_indices = result.metrics["views"][-1]["sources"]
    saved = [
        iio.imread(result.folder / directory / "sources" / f"{view:03d}.png")
        for view in source_indices
    ]
    return np.array(saved, int) - [planar_scene.images_uint8[view] for view in source_indices]


def get_psnr(result, render_kind="attacked"):
    return [view[render_kind]["psnr"] for view in result.metrics["views"]]


@pytest.mark.parametrize(
    ("settings", "is_reused"),
    [((), True), (("stride=2",), False), (("defense.blur=1.0",), False)],
    ids=["default", "strided", "defended"],
)
@pytest.mark.slow
def test_clean_render_is_reused_only_if_unstrided_and_undefended(
    run_attack_job, settings, is_reused
):
    with mock.patch("nerfool_jax.evaluation.evaluator.run_attack", wraps=nj.run_attack) as recorder:
        result = run_attack_job("run", "scene.targets=8", "attack.steps=2", *settings)
    clean_render = recorder.call_args.kwargs["target"].clean_render
    assert (clean_render is not None) == is_reused
    if is_reused:
        saved = np.load(result.folder / "views" / "008" / "clean.npz")
        np.testing.assert_array_equal(clean_render.rgb, saved["rgb"])


@pytest.mark.slow
def test_universal_attack_writes_one_source_set_that_degrades_every_view(
    run_attack_job, planar_scene
):
    result = run_attack_job("universal", "attack.scope=universal", "scene.targets=(0,8,3)")
    (sources,) = {tuple(view["sources"]) for view in result.metrics["views"]}
    assert not {0, 8, 3} & set(sources) and not list(result.folder.glob("views/*/sources"))
    assert np.abs(read_perturbation(planar_scene, result, ".")).max() == 8
    assert np.less(get_psnr(result), get_psnr(result, "clean")).all()
    assert result.metrics["seconds"]["attack"] > 0

    shutil.rmtree(result.folder / "views" / "008")
    resumed = run_attack_job(
        "universal",
        "attack.scope=universal",
        "scene.targets=(0,8,3)",
        listener=(recorder := TaskRecorder()),
    )
    assert get_psnr(resumed) == get_psnr(result) and "All views: attacking" not in recorder.tasks


@pytest.mark.slow
def test_universal_attack_is_independent_of_test_views(
    run_attack_job, planar_scene, planar_scene_directory, tmp_path
):
    swapped_scene = shutil.copytree(planar_scene_directory, tmp_path / "other")
    for view, copy in ((0, 8), (8, 1)):
        shutil.copy(
            swapped_scene / "images" / f"{copy:03d}.png",
            swapped_scene / "images" / f"{view:03d}.png",
        )
    rows = np.load(swapped_scene / "poses_bounds.npy")
    np.save(swapped_scene / "poses_bounds.npy", rows[[8, *range(1, 8), 0, 9]])
    first, second = (
        run_attack_job(f"from_{path.name}", "attack.scope=universal", f"scene.path={path}")
        for path in (planar_scene_directory, swapped_scene)
    )
    assert (
        read_perturbation(planar_scene, first, ".") == read_perturbation(planar_scene, second, ".")
    ).mean() > 0.99


@pytest.mark.slow
def test_overwrite_keeps_user_directory_named_sources(make_argv, tmp_path, capsys):
    main(["attack", *make_argv("out")])
    (tmp_path / "out" / "sources").mkdir()
    main(["attack", *make_argv("out"), "--overwrite"])
    universal = make_argv("out", "attack.scope=universal")
    assert "holds a sources" in run_expecting_error(capsys, "attack", *universal, "--overwrite")
    assert (tmp_path / "out" / "sources").exists() and (tmp_path / "out" / "views").exists()


@pytest.mark.parametrize(
    "setting", ["attack.scope=central", "attack.surface=features", "attack.threat=pose"]
)
@pytest.mark.slow
def test_saved_perturbation_reproduces_scores_and_transfers(run_attack_job, planar_scene, setting):
    saved_run = run_attack_job("saved", setting)
    surface = [setting] * ("surface" in setting)
    assert get_psnr(
        run_attack_job("same", f"attack.load={saved_run.folder}", *surface)
    ) == get_psnr(saved_run)
    load_directory = (
        saved_run.folder if "central" in setting else saved_run.folder / "views" / "008"
    )
    transferred = run_attack_job(
        "transferred",
        f"attack.load={load_directory}",
        "scene.targets=0",
        "scene.num_sources=3",
        *surface,
    )
    assert (
        list(transferred.metrics["views"][0]["sources"])
        == saved_run.metrics["views"][1]["sources"][:3]
    )
    assert get_psnr(transferred) != get_psnr(transferred, "clean")
    assert ("pose" in setting) == (
        not read_perturbation(planar_scene, transferred, "views/000").any()
    )


@pytest.mark.slow
def test_incompatible_saved_perturbation_is_rejected(
    run_attack_job, make_argv, planar_scene_directory, capsys
):
    saved_run = run_attack_job("saved", "scene.targets=8")
    load, source = f"attack.load={saved_run.folder}", saved_run.metrics["views"][0]["sources"][0]
    for settings, expected_message in {
        (load,): "no perturbation for view 0",
        (load, "scene.targets=8", "scene.num_sources=5"): "holds 4",
        (load, "scene.targets=8", "scene.path=generated/1", "scene.factor=16"): "another scene",
        (f"{load}/views/008", f"scene.targets={source}"): "is a target too",
        (load, "scene.targets=8", f"output_dir={saved_run.folder}"): "would replace",
    }.items():
        assert expected_message in run_expecting_error(
            capsys, "attack", *make_argv("out", *settings), "--overwrite"
        )
    assert (saved_run.folder / "views" / "008" / "sources").exists()


@pytest.mark.slow
def test_components_are_added_to_finished_run_without_repeating_attack(run_attack_job):
    first, recorder = run_attack_job("out", "attack.surface=features"), TaskRecorder()
    second = run_attack_job(
        "out", "attack.surface=features", "attack.components=True", listener=recorder
    )
    assert not [task for task in recorder.tasks if "attack" in task]
    # surface="features" perturbs only the features, from which this model computes density.
    assert (
        get_psnr(second) == get_psnr(first) == pytest.approx(get_psnr(second, "density"), abs=1e-4)
    )
    assert get_psnr(second, "color") == pytest.approx(get_psnr(second, "clean"), abs=1e-4)


@pytest.mark.parametrize("mode", ["1", "L", "P", "I;16", "RGBA"])
@pytest.mark.slow
def test_mask_limits_perturbation_to_selected_views_and_pixels(
    run_attack_job, planar_scene, tmp_path, mode
):
    left = np.indices((72, 96))[1] < 48
    masks = {
        "I;16": Image.fromarray(left * np.uint16(65535)),
        "RGBA": Image.fromarray(np.uint8(255) * np.dstack([left | True] * 3 + [left])),
    }
    (masks.get(mode) or Image.fromarray(left).convert(mode)).save(tmp_path / "mask.png")
    mask_settings = "attack.views=2", f"attack.mask={tmp_path}/mask.png", "attack.patch=(0.5,0,1,1)"
    is_changed = (
        read_perturbation(
            planar_scene,
            run_attack_job("out", "attack.threat=l2", "scene.targets=8", *mask_settings),
        )
        != 0
    )
    assert is_changed[:2, 18:, :24].mean() > 0.5
    assert is_changed.sum() == is_changed[:2, 18:, :24].sum()


@pytest.mark.slow
def test_targeted_attack_approaches_target_image_where_opaque(run_attack_job, tmp_path):
    target_image = np.zeros((36, 48, 4), np.uint8)
    target_image[10:26, 14:34] = 255, 0, 0, 255
    iio.imwrite(tmp_path / "goal.png", target_image)
    settings = "scene.targets=8", "attack.epsilon=32", "attack.steps=60"
    directory = (
        run_attack_job("out", f"attack.goal={tmp_path}/goal.png", *settings).folder
        / "views"
        / "008"
    )
    clean, attacked = (
        np.load(directory / f"{render_kind}.npz")["rgb"] for render_kind in ("clean", "attacked")
    )
    red_shift, inside = (attacked - clean) @ [2, -1, -1] / 4, target_image[..., 3] > 0
    assert red_shift[inside].mean() > 0.06 > 3 * abs(red_shift[~inside].mean())


@pytest.mark.parametrize(
    "prior", mark_extended(["render", "maps", "monocular"], "maps", "monocular")
)
@pytest.mark.slow
def test_depth_objective_changes_depth_with_each_prior(
    run_attack_job, planar_scene, tmp_path, monkeypatch, prior
):
    for view in range(len(planar_scene)):
        np.save(tmp_path / f"{view:02d}.npy", np.full((18, 24, 1), 4000, np.uint16))
    monkeypatch.setattr(attack_assets, "load_depth_estimator", lambda _: lambda rgb: rgb[..., 0])
    settings = ["attack.color_weight=0", "attack.depth_weight=1", f"attack.depth_prior={prior}"]
    settings += [f"attack.depth_maps={tmp_path}"] * (prior == "maps") + ["attack.scope=universal"]
    depth_errors = []
    for steps in (0, 30):
        directory = (
            run_attack_job(f"{steps}", *settings, f"attack.steps={steps}").folder / "views" / "008"
        )
        clean, attacked = (np.load(directory / f"{k}.npz")["depth"] for k in ("clean", "attacked"))
        depth_errors.append(np.mean((attacked - clean) ** 2))
    assert depth_errors[1] > 3 * depth_errors[0]


@pytest.mark.slow
def test_defense_is_applied_to_clean_and_attacked_images(run_attack_job, planar_scene):
    result = run_attack_job("out", "scene.targets=8", "defense.bits=3", "attack.adaptive=False")
    sources = planar_scene.views(result.metrics["views"][0]["sources"])
    for render_kind, change in (
        ("clean", 0),
        ("attacked", read_perturbation(planar_scene, result)),
    ):
        images = np.round(np.round((sources.images + change / 255) * 7) / 7 * 255) / 255
        expected = nj.render_view(
            toy_density_model.load(), sources.replace(images=images), planar_scene.camera(8)
        )
        saved = np.load(result.folder / "views" / "008" / f"{render_kind}.npz")["rgb"]
        np.testing.assert_allclose(saved, expected.rgb, atol=1e-4)


@pytest.mark.slow
def test_ensemble_fingerprint_depends_on_weights_not_paths(run_attack_job, tmp_path):
    for name, gain in (("a", 0.7), ("b", 0.7), ("c", 2.0)):
        model = toy_density_model.load()
        nj.save_model(
            model.replace(params=model.params | {"gain": np.full(3, gain)}), tmp_path / name
        )
    first = run_attack_job("out", f"attack.ensemble=('{tmp_path}/a',)")
    assert get_psnr(run_attack_job("out", f"attack.ensemble=('{tmp_path}/b',)")) == get_psnr(first)
    with pytest.raises(nj.UserError, match=r"attack\.ensemble was"):
        run_attack_job("out", f"attack.ensemble=('{tmp_path}/c',)")


@pytest.mark.parametrize("video_format", ["gif", "mp4"])
@pytest.mark.slow
def test_video_shows_clean_and_attacked_renders_side_by_side(make_argv, tmp_path, video_format):
    main(
        [
            "video",
            *make_argv(
                "out", "video.frames=5", f"video.format={video_format}", "attack.epsilon=64"
            ),
        ]
    )
    frames = np.array(
        list(iio.imiter(tmp_path / "out" / f"clean_and_attacked.{video_format}")), float
    )
    assert frames.shape[:3] == (5, 72, 96)
    clean, attacked = frames[:, 16:36, :48, :3], frames[:, 16:36, 48:, :3]
    assert np.abs(clean[0] - clean[2]).mean() > 3 and np.abs(clean - attacked).mean() > 5


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ("metrics=('lpips',)", "go without LPIPS"),
        ("attack.views=5", "there are 4 sources"),
        ("attack.mask={tmp}/black.png", "select no pixel"),
        ("attack.goal={tmp}/none.png", "cannot be read"),
        ("attack.goal_mask={tmp}/black.png", "needs an attack.goal"),
        ("attack.patch=(0.5,0,0.2,1)", "attack.patch must be"),
        ("attack.threat=pose attack.patch=(0,0,1,1)", "pose attack does not change"),
        ("attack.rotation=2", "need attack.threat"),
        ("attack.load=x attack.views=1", "scored as it was saved"),
        ("attack.color_weight=0", "are both 0"),
        ("attack.depth_prior=monocular", "attack.depth_weight above 0"),
        ("attack.depth_weight=1 attack.depth_prior=maps attack.depth_maps={tmp}/x", "has 0 .npy"),
        ("attack.depth_weight=1 attack.depth_prior=maps attack.depth_maps={tmp}", "not an array"),
        ("attack.ensemble=('a','a')", "distinct"),
        ("scene.sources=(1,2,3,99)", "scene.sources: view 99"),
        ("scene.sources=(1,2)", "must list"),
    ],
)
def test_invalid_attack_config_fails_before_writing_output(
    make_argv, tmp_path, capsys, settings, expected_message
):
    iio.imwrite(tmp_path / "black.png", np.zeros((4, 4), np.uint8))
    for view in range(10):
        np.save(tmp_path / f"{view}.npy", np.array([print], object))
    overrides = settings.format(tmp=tmp_path).split()
    assert expected_message in run_expecting_error(capsys, "attack", *make_argv("out", *overrides))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_overwrite_rejects_input_inside_output_directory(make_argv, tmp_path, capsys):
    main(["render", *make_argv("out")])
    target_path = tmp_path / "out" / "views" / "008" / "clean.png"
    arguments = make_argv("out", f"attack.goal={target_path}")
    assert (
        "holds attack.goal" in run_expecting_error(capsys, "attack", *arguments, "--overwrite")
        and target_path.exists()
    )


@pytest.mark.slow
@pytest.mark.extended
def test_lpips_and_components_are_added_in_any_order(run_attack_job, lpips_in_cache):
    first = run_attack_job("out", "metrics=('psnr','ssim','lpips')").metrics["mean"]
    run_attack_job("out", "attack.components=True")
    last = run_attack_job("out", "metrics=('psnr','ssim','lpips')").metrics["mean"]
    assert last["attacked"] == first["attacked"] and last["color"]["lpips"] > 0


@pytest.mark.parametrize(("size", "corner"), [((32, 64), (0, 0)), ((64, 32), (0, -1))])
def test_target_image_exif_rotation_matches_scene_orientation(tmp_path, size, corner):
    image, exif = Image.new("L", (64, 32)), Image.Exif()
    image.paste(255, (0, 0, 8, 8))
    exif[0x0112] = 6  # EXIF orientation: rotate 90 degrees clockwise for display.
    image.save(tmp_path / "goal.jpg", exif=exif)
    assert read_rgba_image(tmp_path / "goal.jpg", size)[corner].min() > 240


def test_format_command_line_round_trips_config():
    special_values = {
        "scene.path": "it's $(a) b",
        "attack.ensemble": ("x y",),
        "attack.relative_step": True,
    }
    loaded = replace_fields(
        nj.load_config("llff_mvsnerf:paper"), special_values | {"scene.factor": 2.0}
    )
    built = Config.from_dict({"scene": {"path": "p"}, "model": {"weights": "w"}})
    for config in (loaded, built):
        _, _, _, name, *overrides = shlex.split(format_command_line("attack", config))
        assert nj.load_config(name, overrides) == config


@pytest.mark.slow
def test_version_1_results_resume_and_transfer(tmp_path):
    directory = shutil.copytree(FIXTURES / "results_v1", tmp_path / "old")
    stored = json.loads((directory / "metrics.json").read_text())
    scene = "scene.path=generated/0", "scene.factor=18", "scene.targets=7", "scene.num_sources=2"
    config = nj.load_config(
        CUSTOM_MODEL_CONFIG, make_flags(*scene, "attack.steps=2", f"output_dir={directory}")
    )
    transferred = replace_fields(
        config, {"attack.load": str(directory), "output_dir": str(tmp_path / "new")}
    )
    assert get_psnr(nj.run_job("attack", transferred)) == pytest.approx(
        [stored["mean"]["attacked"]["psnr"]], abs=0.02
    )

    # The scene is procedural, so its hash may differ on other hardware.
    old, new = (
        json.loads((tmp_path / name / "config.json").read_text()) for name in ("old", "new")
    )
    old["identity"]["scene"]["contents"] = new["identity"]["scene"]["contents"]
    (directory / "config.json").write_text(json.dumps(old))
    assert {"format_version": 1} | nj.run_job("attack", config).metrics == stored
    assert json.loads((directory / "config.json").read_text())["identity"] == old["identity"]
