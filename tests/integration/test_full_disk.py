"""A failed write preserves the saved files, and its error message names the path."""

import shutil
from functools import partial

import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.cli.errors import handle_user_errors
from nerfool_jax.cli.main import main
from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.runs.result_store import ResultStore
from nerfool_jax.runs.training_directory import TrainingDirectory
from nerfool_jax.runs.training_log import TrainingLog
from nerfool_jax.storage import orbax_io
from nerfool_jax.training.checkpoints import Checkpoints, Position
from nerfool_jax.training.optimizer import ParameterFlattener, TrainState
from nerfool_jax.visualization.video import write_video
from tests.helpers import toy_trainable_model
from tests.helpers.commands import CUSTOM_MODEL_CONFIG, make_flags
from tests.helpers.disks import full_disk, read_only_disk, snapshot_directory
from tests.helpers.synthetic import FIXTURES, write_case

RANDOM_IMAGES = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)

pytestmark = [
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning"),
]


@pytest.fixture
def run_expecting_write_error(capsys, caplog, tmp_path):
    """Returns a function that runs `action` in the context `disk` and returns the error line."""

    def run(disk, action, preserves_files=True):
        before = snapshot_directory(tmp_path)
        with pytest.raises(SystemExit) as exit_info, disk, handle_user_errors():
            action()
        *_, message = lines = capsys.readouterr().err.splitlines()
        assert exit_info.value.code == 2 and "Traceback" not in str(lines) and not caplog.records
        assert ".unfinished" not in message
        assert str(tmp_path) in message
        assert not preserves_files or snapshot_directory(tmp_path) == before
        return message

    return run


@pytest.mark.slow
def test_failed_overwrite_preserves_results(
    run_expecting_write_error, planar_scene_directory, tmp_path
):
    settings = f"scene.path={planar_scene_directory}", "scene.factor=1", f"output_dir={tmp_path}"
    command = ["render", "--config", CUSTOM_MODEL_CONFIG, *make_flags(*settings)]
    main(command)
    overwrite_command = [*command, *make_flags("scene.targets=3"), "--overwrite"]
    assert "permissions" in run_expecting_write_error(
        read_only_disk(), partial(main, overwrite_command)
    )
    assert "free some space" in run_expecting_write_error(
        full_disk(100), partial(main, overwrite_command)
    )
    assert str(tmp_path) in run_expecting_write_error(
        full_disk(10_000), partial(main, overwrite_command)
    )
    assert "report.html" in run_expecting_write_error(full_disk(10_000), partial(main, command))
    shutil.rmtree(tmp_path / "views" / "008")
    assert "views/008" in run_expecting_write_error(
        full_disk(10_000), partial(main, command), preserves_files=False
    )
    assert [path.name for path in (tmp_path / "views").iterdir()] == ["000"]
    main(overwrite_command)
    assert [path.name for path in (tmp_path / "views").iterdir()] == ["003"]


def test_universal_perturbation_is_replaced_atomically(run_expecting_write_error, tmp_path):
    shutil.copytree(FIXTURES / "universal_v1", tmp_path, dirs_exist_ok=True)
    store = ResultStore(tmp_path, is_shared=True)
    record = store.read_shared() | {"sources": [1, 2, 3]}
    store.open_run({"identity": {"command": "attack"}}, overwrite=True)
    write = partial(store.write_shared, record, AdversarialViews((1, 2, 3), RANDOM_IMAGES))
    run_expecting_write_error(full_disk(5000), write)
    assert not store.has_shared() and not store.has_view(7)
    write()
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "sources.json", "sources"}
    np.testing.assert_array_equal(store.read_adversarial_views(7).images, RANDOM_IMAGES)


def test_failed_save_or_overwrite_preserves_checkpoints(run_expecting_write_error, tmp_path):
    flattener, description = (
        ParameterFlattener({"gain": np.zeros(5000)}),
        {"identity": {"command": "train"}},
    )
    open_run = partial(TrainingDirectory(tmp_path).open_run, description, overwrite=True)
    open_run()
    checkpoints = Checkpoints(tmp_path / "checkpoints", flattener)
    state = TrainState.create(RANDOM_IMAGES.ravel()[:5000].astype(np.float32))
    checkpoints.save(Position(1, 1, 1), state)
    for disk in (read_only_disk, partial(full_disk, 10), partial(full_disk, 2000)):
        run_expecting_write_error(disk(), partial(checkpoints.save, Position(2, 2, 1), state))
    run_expecting_write_error(full_disk(10), open_run)
    assert checkpoints.load_latest()[0].step == 1


def test_orbax_disk_full_error_becomes_os_error(tmp_path, monkeypatch):
    class Checkpointer:
        def save(self, *_):
            raise ValueError("RESOURCE_EXHAUSTED: Failed writing [os_error_code='28']")

    monkeypatch.setattr(orbax_io, "_make_checkpointer", Checkpointer)
    with pytest.raises(OSError, match="No space left"):
        nj.save_model(toy_trainable_model.load(), tmp_path / "weights")


def test_training_log_raises_on_write_failure_and_resumes(tmp_path):
    log = TrainingLog(tmp_path, 0)
    log.write(1, {"loss": 1.0})
    with pytest.raises(OSError, match=f"too large.*{tmp_path.name}"), full_disk(2000):
        log.write(2, {"loss": 0.5}, {"image": RANDOM_IMAGES[0]})
    log.close()
    TrainingLog(tmp_path, 1).close()
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 1


@pytest.mark.slow
def test_failed_weight_export_leaves_no_partial_file(run_expecting_write_error, tmp_path):
    model = nj.load_model(write_case("mvsnerf", tmp_path).model.weights)
    for disk in (read_only_disk, partial(full_disk, 5000)):
        assert "new.pth" in run_expecting_write_error(
            disk(), partial(nj.export_model, model, tmp_path / "new.pth")
        )
        run_expecting_write_error(disk(), partial(nj.save_model, model, tmp_path / "new"))


@pytest.mark.parametrize("name", ["video.gif", "video.mp4"])
@pytest.mark.slow
def test_failed_video_write_preserves_existing_file(name, run_expecting_write_error, tmp_path):
    write_video(tmp_path / name, RANDOM_IMAGES[:1], 10)
    assert name in run_expecting_write_error(
        full_disk(500), partial(write_video, tmp_path / name, RANDOM_IMAGES, 10)
    )
