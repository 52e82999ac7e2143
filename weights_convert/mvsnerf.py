"""Checkpoints of apchenstu/mvsnerf with its `v0` MLP, the released one."""

import re

from weights_convert.layout import Architecture, Layout, Tensors, prefix_layer_names

MLP_PREFIX = "network_fn_state_dict.nerf"


def _infer_architecture(tensors: Tensors) -> Architecture:
    layer = re.compile(rf"{MLP_PREFIX}\.pts_linears\.\d+\.weight")
    return {
        "depth": sum(bool(layer.fullmatch(name)) for name in tensors),
        "width": len(tensors[f"{MLP_PREFIX}.pts_bias.weight"]),
    }


def _map_layer_names(architecture: Architecture) -> dict[str, str]:
    blocks = {"cost_reg_2.conv0": "sweep"}
    encoder = {"feature.toplayer": "features/output"}
    for level, count in enumerate((2, 3, 3)):
        blocks |= {
            f"feature.conv{level}.{index}": f"features/stage{level}_block{index}"
            for index in range(count)
        }
        blocks[f"cost_reg_2.conv{2 * level + 1}"] = f"unet/down{level}"
        blocks[f"cost_reg_2.conv{2 * level + 2}"] = f"unet/across{level}"
        up = f"cost_reg_2.conv{11 - 2 * level}"
        encoder |= {f"{up}.0": f"unet/up{level}", f"{up}.1": f"unet/up{level}/norm"}
    for torch_name, flax_name in blocks.items():
        encoder |= {f"{torch_name}.conv": flax_name, f"{torch_name}.bn": f"{flax_name}/norm"}

    field = {f"pts_linears.{index}": f"layer{index}" for index in range(architecture["depth"])} | {
        "pts_bias": "gain",
        "alpha_linear": "density",
        "feature_linear": "feature",
        "views_linears.0": "view",
        "rgb_linear": "color",
    }
    return prefix_layer_names("network_mvs_state_dict", "encoder", encoder) | prefix_layer_names(
        MLP_PREFIX, "field", field
    )


LAYOUT = Layout(
    signature_tensor=f"{MLP_PREFIX}.pts_bias.weight",
    state_dict_keys=("network_fn_state_dict", "network_mvs_state_dict"),
    infer_architecture=_infer_architecture,
    map_layer_names=_map_layer_names,
    make_extra_entries=lambda _: {"global_step": 0},
    fixed_fields={"planes": 128},
    flag_templates={"samples": "--N_samples {}", "pad": "--pad {}"},
    # Saved if --N_importance is positive, but its renderer only ever queries `network_fn`.
    unused_keys=("network_fine_state_dict",),
    unsupported_tensors={
        "volume.feat_volume": (
            "is a per-scene MVSNeRF checkpoint: it renders from an optimized volume instead of "
            "from source views. Use a generalizable checkpoint, such as mvsnerf/released"
        ),
        "MVSNet.feature.toplayer.weight": (
            "is MVSNeRF's Lightning checkpoint, which omits the MLP. "
            "Use the .tar file that the same run wrote to ckpts/"
        ),
    },
)
