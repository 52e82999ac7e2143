"""Download locations of the paper's scenes, keyed by their `scene.path` names."""

from nerfool_jax.config import BLENDER_SCENES
from nerfool_jax.storage.downloads import PublishedFile

HUGGING_FACE_URL = "https://huggingface.co/datasets/nerfbaselines/nerfbaselines-data/resolve/main"
DEEPVOXELS_URL = "https://drive.google.com/uc?id=1lUvJWB6oFtT8EQ_NzBrXnmi25BufxRfl"

LLFF_SCENES = ("fern", "flower", "fortress", "horns", "leaves", "orchids", "room", "trex")
DEEPVOXELS_SCENES = ("armchair", "cube", "greek", "vase")

PUBLISHED = {
    f"{dataset}/{name}": PublishedFile(
        f"{HUGGING_FACE_URL}/{dataset}/{name}.zip", member, use_directory=True
    )
    for dataset, names, member in (
        ("llff", LLFF_SCENES, "poses_bounds.npy"),
        ("blender", BLENDER_SCENES, "transforms_train.json"),
    )
    for name in names
} | {
    f"deepvoxels/{name}": PublishedFile(
        DEEPVOXELS_URL, f"test/{name}/intrinsics.txt", use_directory=True, shared="deepvoxels/all"
    )
    for name in DEEPVOXELS_SCENES
}

# Values of `compute_signature`, so that a renamed copy of a scene gets its published split.
SIGNATURES = {
    "fern": (20, 1.3421, 0.48882, 1.38418, 1.03988, 1.58192, 0.85536, 0.99178, 1.40945),
    "flower": (34, 1.82829, 0.78522, 1.21307, 0.68019, 0.87513, 1.19859, 0.95605, 1.71248),
}
