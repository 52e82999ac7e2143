"""Checkpoints of TQTQliu/MVSGaussian."""

from weights_convert.layout import Architecture, Layout, prefix_layer_names

BLENDER_NAMES = {
    "agg.view_fc.0": "direction",
    "agg.global_fc.0": "compare",
    "agg.agg_w_fc.0": "pool",
    "agg.fc.0": "pooled",
    "color.0": "blend0",
    "color.2": "blend1",
    "sigma.0": "density",
}
DECODER_NAMES = {"scale_head": "scale", "opacity_head": "opacity", "color_gs": "color"}


def _name_blocks(blocks: dict[str, str]) -> dict[str, str]:
    return {
        f"{torch_name}.{layer}": flax_name + suffix
        for torch_name, flax_name in blocks.items()
        for layer, suffix in (("conv", ""), ("bn", "/norm"))
    }


def _name_pyramid() -> dict[str, str]:
    blocks = {f"conv{n}.{i}": f"pyramid/level{n}_block{i}" for n in range(3) for i in range(2)}
    laterals = {name: f"pyramid/lateral{n}" for n, name in enumerate(("lat0", "lat1", "toplayer"))}
    return _name_blocks(blocks) | laterals | {"smooth0": "smooth0", "smooth1": "smooth1"}


def _name_volume_unet() -> dict[str, str]:
    names = _name_blocks({"conv0": "stem"}) | {"feat_conv.0": "features", "depth_conv.0": "depth"}
    for level in range(3):
        down, across, up = (f"conv{n}" for n in (2 * level + 1, 2 * level + 2, 11 - 2 * level))
        names |= _name_blocks({down: f"down{level}", across: f"across{level}"})
        names |= {f"{up}.0": f"up{level}", f"{up}.1": f"up{level}/norm"}
    return names


def _map_layer_names(_: Architecture) -> dict[str, str]:
    decoders = {
        f"{name}.{2 * i}": f"{head}{i}" for name, head in DECODER_NAMES.items() for i in (0, 1)
    }
    names = prefix_layer_names("net.feature_net", "encoder", _name_pyramid())
    for level, (stage, prefix) in enumerate((("coarse", "coarse_"), ("fine", ""))):
        names |= prefix_layer_names(f"net.cost_reg_{level}", f"depth/{stage}", _name_volume_unet())
        names |= prefix_layer_names(f"net.gs_{level}", f"{prefix}blender", BLENDER_NAMES)
        names |= prefix_layer_names(f"net.gs_{level}", f"{prefix}gaussians", decoders)
        names |= prefix_layer_names(f"net.gs_{level}.Unet", f"{prefix}gaussians", _name_pyramid())
    return names


LAYOUT = Layout(
    signature_tensor="net.gs_1.scale_head.0.weight",
    state_dict_keys=("net",),
    infer_architecture=lambda _: {},
    map_layer_names=_map_layer_names,
    make_extra_entries=lambda _: {"epoch": 0},
    fixed_fields={},
    flag_templates={},
    training_only_fields=frozenset({"coarse_planes", "fine_planes", "splat_weight", "near_depth"}),
)
