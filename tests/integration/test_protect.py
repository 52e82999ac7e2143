"""`protect`, `attack.export`, and saved perturbations at another size."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.runs import protection_state
from nerfool_jax.runs.protection_directory import ProtectionDirectory
from nerfool_jax.scenes.capture_listing import list_capture
from tests.helpers.commands import CUSTOM_MODEL_CONFIG, make_flags, run_expecting_error
from tests.helpers.synthetic import write_planar_scene
from tests.helpers.writers import write_transforms

SETTINGS = {"scene.size": (48,), "scene.num_sources": 3, "attack.steps": 4, "attack.epsilon": 16}
SETTINGS |= {"attack.rays": 256}


class InterruptingListener(nj.Listener):
    def __init__(self, task_name, done_count):
        self.event = task_name, done_count

    def task(self, name, done, total):
        if (name, done) == self.event:
            raise KeyboardInterrupt


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file())
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def read_pixels(file):
    return np.asarray(Image.open(file), int)


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    """JPEG originals of 96x72, PNG copies of half that size, and files that a copy must omit."""
    directory = write_planar_scene(tmp_path_factory.mktemp("capture") / "plane", (72, 96))
    (directory / "images_2").mkdir()
    for file in sorted((directory / "images").iterdir()):
        Image.open(file).save(file.with_name(f"IMG {file.stem}.JPG"), quality=95)
        Image.open(file).resize((48, 36), Image.Resampling.LANCZOS).save(
            directory / "images_2" / file.name
        )
        file.replace(directory / "preview.png")
    (directory / "<b>video.mp4").write_bytes(b"clean frames")
    return directory


@pytest.fixture(scope="module")
def config(capture):
    return nj.load_config(CUSTOM_MODEL_CONFIG, SETTINGS | {"scene.path": capture})


@pytest.fixture(scope="module")
def result(config, capture, tmp_path_factory):
    originals = read_files(capture)
    result = nj.run_protection(config.replace({"output_dir": tmp_path_factory.mktemp("out")}))
    assert read_files(capture) == originals
    return result


@pytest.mark.slow
def test_protect_perturbs_every_stored_image_and_omits_clean_content(result, capture):
    originals, copies = read_files(capture), read_files(result.scene_directory)
    assert sorted(originals.keys() - copies) == result.summary["omitted"]
    assert result.summary["omitted"] == ["<b>video.mp4", "preview.png"]
    assert copies.pop("poses_bounds.npy") == originals["poses_bounds.npy"]
    assert sorted(record["file"] for record in result.summary["images"]) == sorted(copies)
    for name in copies:
        change = read_pixels(result.scene_directory / name) - read_pixels(capture / name)
        assert np.abs(change).max() <= 16 and change.std() > 6
    report = (result.output_directory / "report.html").read_text()
    assert "&lt;b&gt;video.mp4" in report and "per-scene optimization" in report


@pytest.mark.slow
def test_protect_scores_what_an_independent_victim_renders(result, capture, stereo_model, tmp_path):
    (tmp_path / "images").mkdir()
    shutil.copy(result.scene_directory / "poses_bounds.npy", tmp_path)
    for file in (result.scene_directory / "images_2").iterdir():
        Image.open(file).save(tmp_path / "images" / f"{file.stem}.jpg", quality=90)
    victim, clean = (nj.load_scene(path, size=(36, 48)) for path in (tmp_path, capture))
    render = nj.render_view(
        stereo_model, victim.views(victim.nearest_sources(8, 3)), victim.camera(8)
    )
    scores = result.summary["scores"][0]
    expected = float(nj.psnr(render.rgb, clean.image(8)))
    assert scores["views"][1]["scores"]["protected"]["psnr"] == pytest.approx(expected, abs=0.01)
    noise, protected = scores["mean"]["noise"], scores["mean"]["protected"]
    assert protected["psnr"] < noise["psnr"] - 0.3 and protected["novel_psnr"] < 40


@pytest.mark.slow
def test_protect_resumes_to_identical_files(result, config, tmp_path, monkeypatch):
    config = config.replace({"output_dir": tmp_path})
    for seconds, event in ((0, ("Steps", 7)), (999, ("Steps", 13)), (999, ("Views", 2))):
        monkeypatch.setattr(protection_state, "SECONDS_PER_COMMIT", seconds)
        with pytest.raises(KeyboardInterrupt):
            nj.run_protection(config, listener=InterruptingListener(*event))
    resumed = nj.run_protection(config, listener=InterruptingListener("Steps", 0))
    assert read_files(resumed.scene_directory) == read_files(result.scene_directory)
    assert resumed.summary == result.summary and len(list(tmp_path.glob("state/*.npz"))) == 10


@pytest.mark.slow
def test_protect_overwrite_replaces_only_its_own_files(result, capture, tmp_path, capsys):
    output = shutil.copytree(result.output_directory, tmp_path / "out")
    (output / "scene" / "notes.md").write_text("mine")
    settings = (f"{name}={value}" for name, value in SETTINGS.items() if name != "attack.epsilon")
    flags = make_flags(*settings, f"output_dir={output}")
    command = ["protect", "--config", CUSTOM_MODEL_CONFIG, *flags]
    own_copy = f"--config.scene.path={output / 'scene'}"
    assert "would replace" in run_expecting_error(capsys, *command, own_copy, "--overwrite")
    command.append(f"--config.scene.path={capture}")
    assert "attack.epsilon was 16" in run_expecting_error(capsys, *command)
    main([*command, "--overwrite"])
    assert "by at most 8 levels" in capsys.readouterr().out
    assert (output / "scene" / "notes.md").read_text() == "mine"


def test_copy_has_only_camera_files_and_maps_that_still_exist(synthetic_capture, tmp_path):
    scene, directory = tmp_path / "scene", ProtectionDirectory(tmp_path / "out")
    capture = synthetic_capture.select_views(slice(3))
    write_transforms(scene, capture, mask_path="./seg/0.png")
    (scene / "images/000.json").write_text('{"imageData": "clean"}')
    for name, mode in {"seg/0.png": "1", "depth/0.png": "I;16", "masks/0.png": "RGB"}.items():
        (scene / name).parent.mkdir()
        Image.new(mode, (4, 4)).save(scene / name)

    def write_copy():
        stored = nj.load_scene(scene, 1, depth_range=(1, 9)).stored
        listing = list_capture(stored, lambda path: False)
        directory.write_scene(stored, listing, lambda view: np.ones((2, 2, 3)), 8, lambda *_: None)
        return read_files(directory.scene_directory).keys() - {
            f"images/00{i}.png" for i in range(3)
        }

    assert write_copy() == {"transforms.json", "seg/0.png", "depth/0.png"}
    (scene / "depth/0.png").unlink()
    assert write_copy() == {"transforms.json", "seg/0.png"}
    file = scene / "transforms.json"
    file.write_text(file.read_text().replace('"images/', f'"{scene}/images/'))
    with pytest.raises(nj.UserError, match="absolute image paths"):
        write_copy()


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"attack.threat": "l2"}, "attack.threat is set but has no effect"),
        ({"attack.steps": 0}, "above 0"),
        ({"attack.epsilon": 2}, "as a JPEG again"),
        ({"protect.score_scales": (3,)}, "gives no resolution"),
        ({"protect.scales": (0.5, 1)}, "protect.scales starts at 24x18"),
    ],
)
def test_protect_rejects_settings_before_writing(config, tmp_path, settings, expected_message):
    with pytest.raises(nj.UserError, match=expected_message):
        nj.run_protection(config.replace(settings | {"output_dir": tmp_path / "out"}))
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def attack_config(config, tmp_path_factory):
    settings = {"scene.targets": (8,), "output_dir": tmp_path_factory.mktemp("attack")}
    nj.run_job("attack", config := config.replace(settings | {"attack.steps": 8}))
    return config


@pytest.mark.slow
def test_export_writes_original_files_that_downscale_to_the_sources(attack_config, capture):
    view = nj.run_job("attack", attack_config.replace({"attack.export": True})).folder / "views/008"
    record = json.loads((view / "view.json").read_text())
    assert record["source_files"] == [f"images/IMG {index:03d}.JPG" for index in record["sources"]]
    for index, name in zip(record["sources"], record["source_files"], strict=True):
        assert np.abs(read_pixels(view / "export" / name) - read_pixels(capture / name)).max() == 16
        reduced = Image.open(view / "export" / name).resize((48, 36), Image.Resampling.LANCZOS)
        expected = read_pixels(view / f"sources/{index:03d}.png")
        perturbation = expected - read_pixels(capture / f"images_2/{index:03d}.png")
        assert (reduced - expected).std() < 0.4 * perturbation.std()
        assert (view / f"export/images_2/{index:03d}.png").exists()
    nj.run_job("attack", attack_config.replace({"seed": 1}), overwrite=True)
    assert not (view / "export").exists()


@pytest.mark.slow
def test_load_resamples_the_perturbation_onto_sharp_images(attack_config, capture, tmp_path):
    settings = {"scene.path": capture, "scene.factor": 1, "scene.num_sources": 3}
    settings |= {"scene.targets": (8,), "attack.load": attack_config.output_dir}
    nj.run_job("attack", nj.load_config(CUSTOM_MODEL_CONFIG, settings | {"output_dir": tmp_path}))
    for file in sorted(Path(attack_config.output_dir).glob("views/008/sources/*.png")):
        saved = read_pixels(file) - read_pixels(capture / "images_2" / file.name)
        actual = read_pixels(tmp_path / "views/008/sources" / file.name)
        actual -= read_pixels(capture / f"images/IMG {file.stem}.JPG")
        reduced = actual.reshape(36, 2, 48, 2, 3).mean(axis=(1, 3))
        assert (
            np.abs(actual).max() == 16 and np.corrcoef(reduced.ravel(), saved.ravel())[0, 1] > 0.9
        )
