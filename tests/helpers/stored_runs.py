"""Writes run directories with given scores, in the format of the first release."""

import csv
import json
from pathlib import Path

from flax.traverse_util import flatten_dict, unflatten_dict

FIRST_RELEASE_RUN = Path(__file__).parents[1] / "fixtures" / "results_v1"


def write_run(directory, psnrs, settings=None, identity=None, clean_psnr=30.0):
    """`psnrs` is the attacked PSNR by view. `settings` and `identity` change the fixture's."""
    stored = flatten_dict(json.loads((FIRST_RELEASE_RUN / "config.json").read_text()), sep=".")
    settings = {"scene.targets": list(psnrs)} | (settings or {})
    digests = {"scene.contents": "c" + settings.get("scene.path", "")}
    if "model.weights" in settings:
        digests["model.weights"] = "w" + settings["model.weights"]
    fingerprint = settings | digests | (identity or {})
    fingerprint.pop("scene.path", None)
    stored |= settings | {f"identity.{name}": value for name, value in fingerprint.items()}
    views = [
        {"index": index, "clean": {"psnr": clean_psnr}} | ({"attacked": {"psnr": p}} if p else {})
        for index, p in psnrs.items()
    ]
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(unflatten_dict(stored, sep=".")))
    (directory / "metrics.json").write_text(json.dumps({"format_version": 1, "views": views}))
    return directory


def read_csv(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))
