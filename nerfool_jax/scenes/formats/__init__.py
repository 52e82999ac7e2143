"""Registry of scene formats. If a directory contains several, the first in `FORMATS` is read."""

from importlib import import_module

from nerfool_jax.scenes.reader import Format

MODULES = (
    "llff",
    "transforms",
    "colmap",
    "nsvf",
    "objects",
    "spaces",
    "realestate",
    "mvsnet",
    "idr",
)

FORMATS: dict[str, Format] = {
    name: format
    for module in MODULES
    for name, format in import_module(f"{__name__}.{module}").FORMATS.items()
}
