"""Where a scene's pixels come from: its files, and the part of each that a view shows."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from nerfool_jax.scenes.capture import Capture
from nerfool_jax.scenes.image_io import Size
from nerfool_jax.scenes.intrinsics import Lens


@dataclass(frozen=True)
class StoredFiles:
    """The link from a `Scene`'s views back to the files that they were resampled from.

    Attributes:
        directory: The directory that was loaded.
        capture: What the format reader returned for it.
        originals: Each view's file at the original resolution.
        largest_size: The largest working resolution that needs no upscaling.
        boxes: Each view's crop ((top, left), (bottom, right)), as fractions of its files' sides.
        lenses: The intrinsics of each crop at the working resolution.
        pinholes: The same after undistortion.
    """

    directory: Path
    capture: Capture
    originals: Sequence[Path]
    largest_size: Size
    boxes: Float[np.ndarray, "views 2 2"]
    lenses: Sequence[Lens]
    pinholes: Sequence[Lens]

    @property
    def root(self) -> Path:
        """The absolute path of the directory that holds the images and the camera files."""
        return self.capture.root or Path(os.path.abspath(self.directory))  # noqa: PTH100

    def get_relative_path(self, path: Path) -> Path:
        """Returns `path` relative to `root`. Symbolic links keep their own names."""
        return Path(os.path.relpath(path, self.root))

    def list_files(self, view: int) -> list[Path]:
        """Returns the files of `view` at every stored resolution."""
        return list(dict.fromkeys(files[view] for files in self.capture.image_sets))
