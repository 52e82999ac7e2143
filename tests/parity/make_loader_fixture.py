"""Records the output of IBRNet's data loaders on synthetic datasets. Requires PyTorch and OpenCV.

python -m tests.parity.make_loader_fixture CHECKOUT_OF_IBRNET
"""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from tests.helpers.synthetic import FIXTURES
from tests.helpers.writers import LOADER_CASES, write_loader_case


def open_datasets(root, directories):
    from ibrnet.data_loaders import dataset_dict as loaders
    from ibrnet.data_loaders import spaces_dataset

    def make_arguments(testskip=1):
        return SimpleNamespace(
            rootdir=root, num_source_views=3, testskip=testskip, rectify_inplane_rotation=False
        )

    for index in range(1, 100):
        directories["spaces"].with_name(f"scene_{index:03d}").symlink_to(directories["spaces"])
    with mock.patch("numpy.min", return_value=250):  # The loader requires 250 views.
        scanned = loaders["google_scanned"](make_arguments(), "train")
    read_scene = spaces_dataset.ReadScene

    def read_as_one_rig(directory):  # The loader requires 16 cameras per rig.
        return [[view for rig in read_scene(directory) for view in rig]]

    with mock.patch.object(spaces_dataset, "ReadScene", read_as_one_rig):
        spaces = loaders["spaces"](make_arguments(), "train")
    spaces.mode = "test"  # Disables random cropping and flipping.
    return {
        "blender": loaders["nerf_synthetic"](make_arguments(8), "test", "lego"),
        "deepvoxels": loaders["deepvoxels"](make_arguments(10), "test", "vase"),
        "scanned": scanned,
        "spaces": spaces,
        "realestate": loaders["realestate"](make_arguments(), "train"),
    }


def main(checkout):
    sys.path.insert(0, checkout)
    sys.modules.update(
        {name: mock.MagicMock() for name in ("torchvision", "torchvision.transforms")}
    )
    np.random.seed(0)  # noqa: NPY002
    arrays = {}
    with tempfile.TemporaryDirectory() as root:
        directories = {name: write_loader_case(Path(root), name) for name in LOADER_CASES}
        for name, dataset in open_datasets(root, directories).items():
            items = [dataset[i % len(dataset)] for i in range(2)]
            for key in ("camera", "src_cameras", "depth_range"):
                arrays[f"{name}/{key}"] = np.array(
                    [item[key].numpy() for item in items], np.float32
                )
    np.savez_compressed(FIXTURES / "loaders.npz", **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
