"""Validation within the `train` command: attacks and scores the current weights."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict

from nerfool_jax.builders.attack_assets import load_attack_assets
from nerfool_jax.builders.evaluator import make_evaluator
from nerfool_jax.config import Config, replace_fields
from nerfool_jax.evaluation.evaluator import ViewResult
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.quantization import to_uint8
from nerfool_jax.runs.fingerprint import compute_fingerprint, describe_run
from nerfool_jax.runs.records import Record
from nerfool_jax.runs.result_store import ResultStore
from nerfool_jax.runs.stored_evaluation import StoredEvaluation
from nerfool_jax.runtime.distributed import is_true_on_any_host
from nerfool_jax.runtime.listener import Listener, NestedListener
from nerfool_jax.runtime.sharding import use_all_hosts
from nerfool_jax.runtime.signals import StopRequest, StopRequestedError
from nerfool_jax.runtime.timing import Stopwatch
from nerfool_jax.storage.atomic_write import atomic_output
from nerfool_jax.storage.paths import is_remote
from nerfool_jax.training.run_writer import RunWriter
from nerfool_jax.visualization.report import write_report


class _CancelingListener(NestedListener):
    def __init__(self, listener: Listener, stop: StopRequest) -> None:
        super().__init__(listener)
        self._stop = stop

    def task(self, name: str, done: int, total: int) -> None:
        if is_true_on_any_host(self._stop.is_requested):
            raise StopRequestedError
        super().task(name, done, total)


def run_validation(
    config: Config,
    inputs: Inputs,
    step: int,
    writer: RunWriter | None,
    listener: Listener,
    stop: StopRequest,
) -> None:
    """Evaluates `inputs.model` into validation/STEP and logs it.

    Every host must call it, since all devices share each attack and render. Hosts without a
    `writer` discard their copy of the results. A `stop` request on any host raises
    `StopRequestedError` on all of them.
    """
    config = replace_fields(config, {"scene.targets": tuple(inputs.sources)})
    canceling_listener = _CancelingListener(listener, stop)
    with use_all_hosts():
        if not writer:  # LPIPS would need its weights on every host.
            with tempfile.TemporaryDirectory() as temporary_directory:
                config = replace_fields(config, {"metrics": ("psnr",)})
                _evaluate(config, inputs, Path(temporary_directory), canceling_listener)
            return
        directory = writer.directory.path / "validation" / f"{step:09d}"
        config = replace_fields(config, {"output_dir": str(directory)})
        with _open_local_directory(directory) as local_directory:
            mean, images = _evaluate(config, inputs, local_directory, canceling_listener)
            writer.directory.check_lock()
        writer.log.write(step, flatten_dict(mean, sep="/"), images)
        writer.upload_log()
        scores = (
            f"{name.upper()} {clean:.4g} clean, {mean['attacked'][name]:.4g} attacked"
            for name, clean in mean["clean"].items()
        )
        listener.note(f"Step {step}: {'; '.join(scores)}")


def _open_local_directory(directory: Path) -> contextlib.AbstractContextManager[Path]:
    """Yields `directory`, or for object storage a local one that is uploaded on exit."""
    if is_remote(directory):
        return atomic_output(directory, "metrics.json")
    return contextlib.nullcontext(directory)


def _evaluate(
    config: Config, inputs: Inputs, directory: Path, listener: Listener
) -> tuple[Record, dict[str, np.ndarray]]:
    """Returns the mean scores, and each view's ground truth beside its two renders."""
    assets, images = load_attack_assets(config, inputs), {}

    def add_image(result: ViewResult) -> None:
        ground_truth = inputs.scene.images_uint8[result.index][:: config.stride, :: config.stride]
        renders = [to_uint8(result.renders[kind].rgb) for kind in ("clean", "attacked")]
        # The tag is stored in the logs of earlier runs, whose series it continues.
        images[f"photograph_clean_attacked/view_{result.index}"] = np.hstack(
            [ground_truth, *renders]
        )

    with Stopwatch("attack", "render") as stopwatch:
        evaluator = make_evaluator(config, inputs, assets, stopwatch, listener)
        assert evaluator.attack
        store = ResultStore(directory, evaluator.attack.is_shared)
        identity = compute_fingerprint(config, inputs, assets.get_contents())
        store.open_run(describe_run(config, identity), overwrite=True)
        evaluation = StoredEvaluation(evaluator, store, assets.saved_views)
        metrics = evaluation.run(config.metrics, add_image)
    # The report shows no command, since `config` names the weights that training began with.
    write_report(store, inputs.scene, config, metrics, False)
    return metrics["mean"], images
