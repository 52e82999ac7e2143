"""Runs an evaluator over all target views, resuming from and writing to a result store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.evaluation.evaluator import Evaluator, ViewResult
from nerfool_jax.runs.exported_sources import name_source_files
from nerfool_jax.runs.records import RENDER_KINDS, Record
from nerfool_jax.runs.result_store import ResultStore, read_render_file, write_render_file


@dataclass
class StoredEvaluation:
    evaluator: Evaluator
    store: ResultStore
    saved_views: Mapping[int, AdversarialViews]  # By target view; scored instead of attacking.
    # By target view, a file through which several runs share its clean render.
    clean_render_cache: Mapping[int, Path] = field(default_factory=dict)
    _shared_views: AdversarialViews | None = None

    def run(
        self, metric_names: Sequence[str], on_view: Callable[[ViewResult], None] = lambda _: None
    ) -> Record:
        """Evaluates each view that lacks a render or a metric, and returns metrics.json."""
        inputs, store = self.evaluator.inputs, self.store
        records = {i: store.read_view(i) for i in inputs.sources if store.has_view(i)}
        trained_views = inputs.training_record.find_views(inputs.scene)
        for done_count, index in enumerate(inputs.sources):
            if not self._is_complete(records.get(index, {}), metric_names):
                self._report_progress(done_count)
                records[index], result = self._evaluate_view(index, records.get(index, {}))
                on_view(result)
                labels = {"run": str(store.path), "view": index}
                self.evaluator.listener.log_scores(flatten_scores(records[index]), labels)
            finished = [records[i] for i in inputs.sources if i in records]
            metrics = store.write_metrics(finished, trained_views, inputs.warnings)
        self._report_progress(len(records))
        return metrics

    def _report_progress(self, done_count: int) -> None:
        total = len(self.evaluator.inputs.sources)
        self.evaluator.listener.overall(f"{done_count} of {total} views done", done_count, total)

    def _is_complete(self, record: Record, metric_names: Sequence[str]) -> bool:
        kinds = (kind for kind in RENDER_KINDS if kind in self.evaluator.kinds or kind in record)
        return all(name in record.get(kind, ()) for kind in kinds for name in metric_names)

    def _evaluate_view(self, index: int, stored: Record) -> tuple[Record, ViewResult]:
        """Adds to `stored`, which is what an earlier invocation recorded of that view."""
        evaluator, store = self.evaluator, self.store
        evaluator.listener.task(f"View {index}: preparing", 0, 1)
        renders = {kind: store.read_render(index, kind) for kind in RENDER_KINDS if kind in stored}
        cache_file = self.clean_render_cache.get(index)
        if cache_file and cache_file.exists() and "clean" not in renders:
            renders["clean"] = read_render_file(cache_file)
        result = ViewResult(index, renders, self._get_adversarial_views(index))
        evaluator.evaluate_view(result)
        if cache_file and not cache_file.exists():
            write_render_file(cache_file, result.renders["clean"])

        scene, sources = evaluator.inputs.scene, evaluator.inputs.sources[index]
        record: Record = {"index": index, "sources": list(sources)}
        record |= name_source_files(scene, sources) | stored
        if result.losses is not None:
            record["losses"] = result.losses
        record |= {kind: stored.get(kind, {}) | scores for kind, scores in result.scores.items()}
        if result.psnr_margins:
            record["psnr_margin"] = result.psnr_margins
        seconds = evaluator.stopwatch.finish_lap().items()
        record["seconds"] = {
            name: s + stored.get("seconds", {}).get(name, 0) for name, s in seconds
        }
        new_renders = {kind: r for kind, r in result.renders.items() if kind not in stored}
        store.write_view(record, new_renders, None if store.is_shared else result.adversarial_views)
        return record, result

    def _get_adversarial_views(self, index: int) -> AdversarialViews | None:
        """Returns None if that view is yet to be attacked on its own, or is not attacked."""
        store = self.store
        if store.is_shared:
            self._shared_views = self._shared_views or self._read_or_attack_shared(index)
            return self._shared_views
        if self.evaluator.attack and store.has_view(index):
            return store.read_adversarial_views(index)
        return self.saved_views.get(index)

    def _read_or_attack_shared(self, index: int) -> AdversarialViews:
        if self.store.has_shared():
            return self.store.read_adversarial_views(index)
        self.evaluator.attack_view(result := ViewResult(index))
        assert result.adversarial_views
        record = {
            "sources": result.adversarial_views.sources,
            **name_source_files(self.evaluator.inputs.scene, result.adversarial_views.sources),
            "losses": result.losses,
            "seconds": self.evaluator.stopwatch.finish_lap(),
        }
        self.store.write_shared(record, result.adversarial_views)
        return result.adversarial_views


def flatten_scores(record: Record) -> dict[str, float]:
    """Returns the scores in a view's `record` by names such as "attacked_psnr"."""
    return {
        f"{kind}_{metric}": score
        for kind in RENDER_KINDS
        for metric, score in record.get(kind, {}).items()
    }
