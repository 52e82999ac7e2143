"""Checkpoints of VITA-Group/GNT and of GATECH-EIC/NeRFool's GNT."""

import re

from weights_convert.coarse_fine import (
    FIXED_FIELDS,
    FLAG_TEMPLATES,
    STATE_DICT_KEYS,
    infer_feature_widths,
    make_initial_optimizer_state,
    map_coarse_fine_names,
)
from weights_convert.layout import Architecture, Layout, Tensors

BLOCK_LAYER_NAMES = {
    "attn_norm": "norm",
    "attn.q_fc": "attention/query",
    "attn.k_fc": "attention/key",
    "attn.v_fc": "attention/value",
    "attn.pos_fc.0": "attention/direction0",
    "attn.pos_fc.2": "attention/direction1",
    "attn.attn_fc.0": "attention/score0",
    "attn.attn_fc.2": "attention/score1",
    "attn.out_fc": "attention/output",
    "ff_norm": "hidden_norm",
    "ff.fc1": "hidden",
    "ff.fc2": "output",
}


def _infer_architecture(tensors: Tensors) -> Architecture:
    layer_norm = re.compile(r"net_coarse\.view_crosstrans\.\d+\.attn_norm\.weight")
    return infer_feature_widths(tensors, "rgbfeat_fc.0.weight", axis=1) | {
        "depth": sum(bool(layer_norm.fullmatch(name)) for name in tensors),
        "width": len(tensors["net_coarse.rgbfeat_fc.0.weight"]),
    }


def _map_layer_names(architecture: Architecture) -> dict[str, str]:
    names = {"rgbfeat_fc.0": "embed0", "rgbfeat_fc.2": "embed1", "norm": "norm", "rgb_fc": "color"}
    for index in range(architecture["depth"]):
        names |= {
            f"q_fcs.{index}.0": f"place{index}_hidden",
            f"q_fcs.{index}.2": f"place{index}_output",
        }
        # Despite its name, view_selftrans attends along the ray.
        for block, prefix in (("view_crosstrans", "views"), ("view_selftrans", "ray")):
            names |= {
                f"{block}.{index}.{torch_name}": f"{prefix}{index}_{flax_name}"
                for torch_name, flax_name in BLOCK_LAYER_NAMES.items()
            }
    return map_coarse_fine_names(names)


LAYOUT = Layout(
    signature_tensor="net_coarse.rgbfeat_fc.0.weight",
    state_dict_keys=STATE_DICT_KEYS,
    infer_architecture=_infer_architecture,
    map_layer_names=_map_layer_names,
    make_extra_entries=make_initial_optimizer_state,
    fixed_fields=FIXED_FIELDS,
    flag_templates=FLAG_TEMPLATES,
    training_only_fields=frozenset({"dropout"}),
)
