"""Training with its output, its initial weights and its collections in object storage."""

import contextlib
import itertools
import json

import chex
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.runs.manifest import read_description
from nerfool_jax.runs.training_directory import TrainingDirectory
from nerfool_jax.storage import remote
from nerfool_jax.storage.listing import list_files
from nerfool_jax.storage.paths import parse_path
from nerfool_jax.storage.remote_cache import locate_path
from nerfool_jax.training.checkpoints import Checkpoints, Position
from nerfool_jax.training.optimizer import ParameterFlattener, TrainState
from tests.helpers import toy_trainable_model
from tests.helpers.commands import make_flags, run_expecting_error
from tests.helpers.object_storage import EMULATORS
from tests.helpers.synthetic import FIXTURES, write_planar_scene
from tests.helpers.training_processes import CONFIG, assert_checkpoints_close, make_argv, read_log

pytestmark = pytest.mark.slow
test_indices = itertools.count()


@pytest.fixture(scope="module", params=["gs", pytest.param("s3", marks=pytest.mark.extended)])
def bucket_url(request):
    with EMULATORS[request.param]() as url:
        yield url


@pytest.fixture
def remote_directory(bucket_url, tmp_path, monkeypatch):
    """An unused remote path. The working directory is empty, and must stay so."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield parse_path(f"{bucket_url}/test {next(test_indices)}", "url")
    assert not list((tmp_path / "cwd").iterdir())


def test_remote_run_resumes_and_matches_local_run(remote_directory, tmp_path, capsys):
    run, settings = remote_directory / "run", ("train.save_every=2", "train.log_every=1")
    main(make_argv(run, *settings, "train.validate_every=6"))
    (run / "checkpoints" / "000000004" / "notes.txt").write_text("mine")
    main(make_argv(run, *settings, "train.steps=10"))
    assert f"Weights: {run}/weights" in capsys.readouterr().out
    main(make_argv((tmp_path / "local run").as_uri(), *settings, "train.steps=10"))

    with remote.open_local_copy(run) as copy:
        assert_checkpoints_close(copy, tmp_path / "local run", rtol=0)
        logs = [[r.get("loss") for r in read_log(path)] for path in (copy, tmp_path / "local run")]
        assert logs[0] == [*logs[1][:6], None, *logs[1][6:]]  # The validation has no loss.
        events = EventAccumulator(str(copy / "tensorboard")).Reload()
        assert [event.value for event in events.Scalars("loss")] == pytest.approx(logs[1])
        assert len(events.Images("photograph_clean_attacked/view_7")) == 1
        assert (copy / "validation" / "000000006" / "report.html").exists()
        assert json.loads((copy / "weights-000000006" / "training.json").read_text())["step"] == 6
        assert len(list(copy.glob("checkpoints/*/checkpoint.json"))) == 2
        assert not (copy / ".nerfool.lock").exists()
    chex.assert_trees_all_equal(
        nj.load_params(f"{run}/weights"), nj.load_params(tmp_path / "local run" / "weights")
    )

    command = make_argv(run, "train.rays=16", "train.steps=10")
    assert "train.rays was 32" in run_expecting_error(capsys, *command)
    own_weights = make_flags(f"model.weights={run}/weights")
    assert "would replace" in run_expecting_error(capsys, *command, *own_weights, "--overwrite")
    main([*make_argv(run, "train.steps=1"), "--overwrite"])
    directories = {name.rpartition("/")[0] for name in remote.list_objects(run)}
    assert {name for name in directories if name.count("/") < 2} == {
        *("", "tensorboard", "weights", "weights/params"),
        *("checkpoints/000000001", "checkpoints/000000004"),
    }


def test_failed_upload_leaves_the_previous_checkpoint(remote_directory, monkeypatch):
    checkpoints = Checkpoints(remote_directory, ParameterFlattener({"gain": np.zeros(3)}))
    checkpoints.save(Position(1, 1, 1), TrainState.create(np.full(3, 1, np.float32)))
    put_file, new_state = remote_directory.fs.put_file, TrainState.create(np.full(3, 2, np.float32))
    for failing_name in ("manifest.ocdbt", "checkpoint.json"):

        def put_other_files(source, destination, name=failing_name):
            if destination.endswith(name):
                raise RuntimeError("Connection lost")
            put_file(source, destination)

        monkeypatch.setattr(remote_directory.fs, "put_file", put_other_files)
        with pytest.raises(OSError, match="Connection lost"):
            checkpoints.save(Position(2, 2, 1), new_state)
        position, state = checkpoints.load_latest()
        assert position.step == state.weights[0] == 1
    monkeypatch.setattr(remote_directory.fs, "put_file", put_file)
    checkpoints.save(Position(2, 2, 1), new_state)
    position, state = checkpoints.load_latest()
    assert position.step == state.weights[0] == 2


def test_version_1_checkpoint_loads_from_object_storage(remote_directory):
    flattener = ParameterFlattener({"encoder": {"kernel": np.zeros((2, 2))}, "gain": np.zeros(1)})
    remote.upload_path(FIXTURES / "checkpoints_v1", remote_directory)
    actual, expected = (
        Checkpoints(directory, flattener).load_latest()
        for directory in (remote_directory, FIXTURES / "checkpoints_v1")
    )
    assert actual[0] == expected[0] and actual[0].step == 7
    chex.assert_trees_all_equal(actual[1], expected[1])


def test_job_stops_when_another_opens_its_directory(remote_directory):
    class SecondJob(nj.Listener):
        def overall(self, text, done, total):
            if done == 1:
                main(make_argv(remote_directory, "train.steps=3"))

    config = nj.load_config(CONFIG, make_flags(f"output_dir={remote_directory}"))
    with pytest.raises(nj.UserError, match="opened by another job"):
        nj.run_training(config, listener=SecondJob())
    assert Checkpoints(remote_directory / "checkpoints", None).list_steps() == [3]


def test_job_that_is_displaced_during_an_upload_does_not_commit(remote_directory, monkeypatch):
    first, second = (TrainingDirectory(remote_directory) for _ in range(2))
    description = {"identity": {"command": "train"}}
    first.open_run(description, overwrite=False)
    flattener, upload_path = ParameterFlattener({"gain": np.zeros(3)}), remote.upload_path

    def upload_and_displace(*arguments):
        upload_path(*arguments)
        monkeypatch.setattr(remote, "upload_path", upload_path)
        second.open_run(description, overwrite=True)

    monkeypatch.setattr(remote, "upload_path", upload_and_displace)
    checkpoints = Checkpoints(remote_directory / "checkpoints", flattener, first.check_lock)
    with pytest.raises(nj.UserError, match="another job"):
        checkpoints.save(Position(1, 1, 1), TrainState.create(np.ones(3, np.float32)))
    assert checkpoints.load_latest() is None


@pytest.mark.parametrize("method", ["cat_file", "ls", "find", "rm_file"])
def test_failed_request_never_gives_old_checkpoints_a_new_identity(
    remote_directory, monkeypatch, method
):
    directory, original = TrainingDirectory(remote_directory), getattr(remote_directory.fs, method)
    directory.open_run({"identity": {"command": "train", "seed": 0}}, overwrite=False)
    remote.upload_path(FIXTURES / "checkpoints_v1", remote_directory / "checkpoints")
    for failing_index in range(2):
        indices = itertools.count()

        def fail_once(*arguments, indices=indices, index=failing_index, **options):
            if next(indices) == index:
                raise ConnectionResetError
            return original(*arguments, **options)

        monkeypatch.setattr(remote_directory.fs, method, fail_once)
        with contextlib.suppress(OSError):
            directory.open_run({"identity": {"command": "train", "seed": 1}}, overwrite=True)
        monkeypatch.setattr(remote_directory.fs, method, original)
        is_replaced = read_description(remote_directory)["identity"]["seed"] == 1
        assert not (is_replaced and list_files(remote_directory / "checkpoints"))


def test_remote_weights_and_collections_give_the_local_result(remote_directory, tmp_path, capsys):
    model = toy_trainable_model.load()
    model = model.replace(params=model.params | {"gain": np.float32([0.5, 0.6, 0.9])})
    for name in "ab":
        write_planar_scene(tmp_path / "local" / "scenes" / name)
    remote.upload_path(tmp_path / "local", remote_directory)
    for root in (tmp_path / "local", remote_directory):
        nj.save_model(model, f"{root}/weights")
    data = make_flags(f"train.data=(('{remote_directory}/scenes',1,1),)")
    main(["pack", "--config", CONFIG, *data, f"--output-dir={remote_directory}/packed"])
    assert f"{remote_directory}/packed/0-scenes" in capsys.readouterr().out

    for name, root, collection in [
        ("expected", tmp_path / "local", "scenes"),
        ("unpacked", remote_directory, "scenes"),
        ("packed", remote_directory, "packed/0-scenes"),
    ]:
        settings = f"model.weights={root}/weights", f"train.data=(('{root}/{collection}',1,1),)"
        main(make_argv(tmp_path / name, *settings))
        assert_checkpoints_close(tmp_path / name, tmp_path / "expected", rtol=0)


def test_cache_follows_changed_objects_and_ignores_siblings(remote_directory):
    (remote_directory / "data2" / "sibling").write_text("other")
    for text in ("first", "other"):  # Equally long.
        (remote_directory / "data" / "a" / "file").write_text(text)
        copy = locate_path(f"{remote_directory}/data/", "field")
        assert {file: file.read_text() for file in list_files(copy)} == {copy / "a" / "file": text}
        assert locate_path(f"{remote_directory}/data/a/file", "field").read_text() == text
    with pytest.raises(nj.UserError, match=r"field: .*/dat does not exist"):
        locate_path(f"{remote_directory}/dat", "field")


def test_missing_bucket_is_reported_and_not_created(remote_directory, capsys):
    url = f"{remote_directory.protocol}://missing/run"
    for flags in (["--dry-run"], []):
        assert "missing" in run_expecting_error(capsys, *make_argv(url), *flags)
    assert not remote_directory.fs.exists("missing")
