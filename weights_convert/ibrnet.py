"""Checkpoints of googleinterns/IBRNet and of GATECH-EIC/NeRFool's IBRNet."""

from weights_convert.coarse_fine import (
    FIXED_FIELDS,
    FLAG_TEMPLATES,
    STATE_DICT_KEYS,
    infer_feature_widths,
    make_initial_optimizer_state,
    map_coarse_fine_names,
)
from weights_convert.layout import Architecture, Layout, Tensors

AGGREGATOR_LAYER_NAMES = {
    "s": "sharpness",
    "pos_encoding": "transformer/positions",
    "ray_dir_fc.0": "direction0",
    "ray_dir_fc.2": "direction1",
    "base_fc.0": "compare0",
    "base_fc.2": "compare1",
    "vis_fc.0": "refine0",
    "vis_fc.2": "refine1",
    "vis_fc2.0": "visibility0",
    "vis_fc2.2": "visibility1",
    "geometry_fc.0": "geometry0",
    "geometry_fc.2": "geometry1",
    "ray_attention.w_qs": "transformer/attention/query",
    "ray_attention.w_ks": "transformer/attention/key",
    "ray_attention.w_vs": "transformer/attention/value",
    "ray_attention.fc": "transformer/attention/output",
    "ray_attention.layer_norm": "transformer/norm",
    "out_geometry_fc.0": "density0",
    "out_geometry_fc.2": "density1",
    "rgb_fc.0": "blend0",
    "rgb_fc.2": "blend1",
    "rgb_fc.4": "blend2",
}


def _infer_architecture(tensors: Tensors) -> Architecture:
    architecture = infer_feature_widths(tensors, "ray_dir_fc.2.weight", axis=0)
    architecture["anti_alias"] = "net_coarse.s" in tensors
    architecture["stored_positions"] = "net_coarse.pos_encoding" in tensors
    if architecture["stored_positions"]:  # NeRFool saves the tables, which have a row per sample.
        architecture["samples"] = coarse = tensors["net_coarse.pos_encoding"].shape[1]
        if architecture["fine_features"]:
            architecture["fine_samples"] = tensors["net_fine.pos_encoding"].shape[1] - coarse
    return architecture


LAYOUT = Layout(
    signature_tensor="net_coarse.ray_dir_fc.2.weight",
    state_dict_keys=STATE_DICT_KEYS,
    infer_architecture=_infer_architecture,
    map_layer_names=lambda _: map_coarse_fine_names(AGGREGATOR_LAYER_NAMES),
    make_extra_entries=make_initial_optimizer_state,
    fixed_fields=FIXED_FIELDS,
    flag_templates=FLAG_TEMPLATES | {"background": "--white_bkgd"},
)
