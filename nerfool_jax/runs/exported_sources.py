"""`attack.export`: an attack's source views, with their original names, formats and sizes."""

from functools import partial
from pathlib import Path

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.runs.manifest import EXPORT_DIRECTORY, FILE_LIST
from nerfool_jax.runs.records import write_record
from nerfool_jax.scenes.capture_listing import get_output_path
from nerfool_jax.scenes.perturbation_resampling import map_to_file, oversample_perturbation
from nerfool_jax.scenes.perturbed_files import check_budget, perturb_file
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.storage.atomic_write import atomic_output


def name_source_files(scene: Scene, indices: tuple[int, ...]) -> dict[str, list[str]]:
    """Returns a record's entry for the original files of those views, if the scene has files."""
    if not (stored := scene.stored):
        return {}
    paths = (stored.get_relative_path(stored.originals[index]) for index in indices)
    return {"source_files": [path.as_posix() for path in paths]}


def check_export(scene: Scene, indices: set[int], epsilon: float) -> None:
    """Raises the errors of `export_sources` for those views, before any attack."""
    if not scene.stored:
        raise UserError(f"attack.export needs image files, but {scene.name} has none. Remove it.")
    for index in sorted(indices):
        for file in scene.stored.list_files(index):
            get_output_path(scene.stored, file)
            check_budget(file, epsilon)


def export_sources(directory: Path, scene: Scene, views: AdversarialViews, epsilon: float) -> None:
    """Writes `views` below `directory`, unless they are there already."""
    destination, stored, records = directory / EXPORT_DIRECTORY, scene.stored, []
    if (destination / FILE_LIST).exists():
        return
    if destination.exists():
        raise UserError(f"attack.export: {destination} exists, but is not an export. Move it.")
    assert stored
    with atomic_output(destination) as staged:
        for index, image in zip(views.sources, views.images, strict=True):
            perturbation = image.astype(np.float32) - scene.images_uint8[index]
            perturbation = oversample_perturbation(perturbation, stored.largest_size)
            resample = partial(map_to_file, perturbation, stored, index)
            for file in stored.list_files(index):  # A victim may load any of the resolutions.
                record = perturb_file(file, resample, epsilon)._asdict()
                path = get_output_path(stored, file)
                (staged / path).parent.mkdir(parents=True, exist_ok=True)
                (staged / path).write_bytes(record.pop("data"))
                records.append({"file": path.as_posix(), "view": index} | record)
        files = [record["file"] for record in records]
        write_record(staged / FILE_LIST, {"files": files, "images": records})
