"""The checkpoint structure that IBRNet and GNT share: encoder, ray networks and optimizer."""

from typing import Any

from weights_convert.layout import Tensors, prefix_layer_names

STATE_DICT_KEYS = ("feature_net", "net_coarse", "net_fine")
FIXED_FIELDS = {"encoder_width": 64}
FLAG_TEMPLATES = {"samples": "--N_samples {}", "fine_samples": "--N_importance {}"}


def _map_encoder_names() -> dict[str, str]:
    convolutions = [("conv1", "bn1", "stem")]
    for stage, block_count in enumerate((3, 4, 6)):
        for block in range(block_count):
            torch_name, flax_name = f"layer{stage + 1}.{block}", f"stage{stage}_block{block}"
            convolutions.append((f"{torch_name}.conv1", f"{torch_name}.bn1", f"{flax_name}/first"))
            convolutions.append((f"{torch_name}.conv2", f"{torch_name}.bn2", f"{flax_name}/second"))
        shortcut = f"layer{stage + 1}.0.downsample"
        convolutions.append((f"{shortcut}.0", f"{shortcut}.1", f"stage{stage}_block0/shortcut"))
    for level, flax_name in ((3, "decoder0"), (2, "decoder1")):
        for torch_name, name in ((f"upconv{level}.conv", "up"), (f"iconv{level}", "merge")):
            convolutions.append((f"{torch_name}.conv", f"{torch_name}.bn", f"{flax_name}/{name}"))

    names = {"out_conv": "output"}
    for convolution, norm, flax_name in convolutions:
        names |= {convolution: flax_name, norm: f"{flax_name}/norm"}
    return names


def map_coarse_fine_names(ray_network_names: dict[str, str]) -> dict[str, str]:
    """Returns the layer name mapping of the encoder and of both ray networks."""
    names = prefix_layer_names("feature_net", "encoder", _map_encoder_names())
    return (
        names
        | prefix_layer_names("net_coarse", "coarse", ray_network_names)
        | prefix_layer_names("net_fine", "fine", ray_network_names)
    )


def infer_feature_widths(tensors: Tensors, layer: str, axis: int) -> dict[str, int]:
    """Infers both passes' feature widths from `layer`, whose `axis` has the features and RGB."""
    fine = tensors.get(f"net_fine.{layer}")
    return {
        "coarse_features": tensors[f"net_coarse.{layer}"].shape[axis] - 3,
        "fine_features": 0 if fine is None else fine.shape[axis] - 3,
    }


def make_initial_optimizer_state(state_dicts: dict[str, Tensors]) -> dict[str, Any]:
    """Returns Adam's initial state, with the published learning rates.

    The PyTorch loaders require an optimizer state even for evaluation.
    """
    groups, offset = [], 0
    for name, learning_rate in (("net_coarse", 5e-4), ("net_fine", 5e-4), ("feature_net", 1e-3)):
        if parameter_count := len(state_dicts.get(name, {}).keys() - {"pos_encoding"}):
            settings = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
            indices = list(range(offset, offset := offset + parameter_count))
            groups.append(
                {"lr": learning_rate, "initial_lr": learning_rate, **settings, "params": indices}
            )
    return {"optimizer": {"state": {}, "param_groups": groups}, "scheduler": {}}
