"""A pretrained monocular depth model from the Hugging Face Hub, run by `transformers`."""

import functools
from collections.abc import Callable

import numpy as np
from PIL import Image

from nerfool_jax.errors import UserError
from nerfool_jax.quantization import to_uint8


@functools.lru_cache(1)
def load_depth_estimator(name: str) -> Callable[[np.ndarray], np.ndarray]:
    """Loads the depth model `name`, which is a Hub model ID or a local directory.

    Returns:
        A function from an RGB image (height, width, 3) in [0, 1] to its inverse depth
        (height, width), up to scale and shift.
    """
    try:
        import torch  # noqa: F401  Without torch, transformers imports but fails later.
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        estimator = transformers.pipeline(
            "depth-estimation",
            name,
            device="cpu",  # JAX preallocates the accelerator's memory.
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True},  # Unpickling can execute code.
        )
    except ImportError as error:
        raise UserError(
            'attack.depth_prior="monocular" needs transformers and PyTorch. '
            "Install them with pip install torch torchvision transformers."
        ) from error
    except (OSError, ValueError) as error:
        raise UserError(
            f"attack.depth_model: {name} could not be loaded ({str(error).splitlines()[0]}).\n"
            "Set it to a Hub model ID or a directory of a depth model with safetensors weights."
        ) from error

    def estimate_inverse_depth(image: np.ndarray) -> np.ndarray:
        pil_image = Image.fromarray(to_uint8(image))
        return estimator(pil_image)["predicted_depth"].float().numpy()

    return estimate_inverse_depth
