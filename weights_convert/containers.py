"""Finds a model's tensors in a checkpoint, whatever dicts and wrapper modules enclose them."""

import re
from collections.abc import Mapping

from weights_convert.layout import Layout, Tensors
from weights_convert.torch_file import CheckpointError

# Attributes under which DataParallel, DistributedDataParallel and torch.compile hold a module.
WRAPPER_ATTRIBUTES = {"module", "_orig_mod"}
# Networks that a training script stores next to the model, and that no render depends on.
LOSS_MODULE = re.compile(r"loss|criterion|lpips|vgg|metric", re.I)


def flatten_state_dicts(state_dicts: Mapping[str, Tensors]) -> Tensors:
    """Returns every tensor by its full dotted name, without `WRAPPER_ATTRIBUTES` at any depth."""
    tensors: Tensors = {}
    for key, state_dict in state_dicts.items():
        for name, tensor in state_dict.items():
            parts = f"{key}.{name}".split(".")
            full_name = ".".join(part for part in parts if part and part not in WRAPPER_ATTRIBUTES)
            if full_name in tensors:
                raise CheckpointError(f"has the tensor {full_name[:80]!r} twice; save one copy")
            tensors[full_name] = tensor
    return tensors


def extract_model_tensors(tensors: Tensors, layout: Layout) -> Tensors:
    """Returns the tensors of `layout`'s model under their native names, or {} if it has none.

    Raises:
        CheckpointError: If there are several copies of the model, or a tensor of
            `layout.unsupported_tensors`.
    """
    for name, message in layout.unsupported_tensors.items():
        if _find_prefixes(tensors, name):
            raise CheckpointError(message)
    # The key of a model's only state dict is a container like any other.
    native_prefix = f"{layout.state_dict_keys[0]}." if len(layout.state_dict_keys) == 1 else ""
    prefixes = _find_prefixes(tensors, layout.signature_tensor.removeprefix(native_prefix))
    if not prefixes:
        return {}
    if len(prefixes) > 1 and native_prefix not in prefixes:
        keys = " and ".join(repr(prefix[:-1][:40]) for prefix in prefixes[:3])
        raise CheckpointError(
            f"has {len(prefixes)} sets of weights, under {keys}; save only the one to load"
        )
    prefix = native_prefix if native_prefix in prefixes else prefixes[0]
    nested_copies = tuple(other for other in prefixes if len(other) > len(prefix))
    renamed = {
        native_prefix + name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not name.startswith(nested_copies)
    }
    return {name: tensor for name, tensor in renamed.items() if _may_affect_renders(name, layout)}


def _find_prefixes(tensors: Tensors, suffix: str) -> list[str]:
    """Returns what precedes `suffix` in the names: nothing, or components that end with a dot."""
    return [name.removesuffix(suffix) for name in tensors if f".{name}".endswith(f".{suffix}")]


def _may_affect_renders(name: str, layout: Layout) -> bool:
    """An unknown network counts, so that a fork's checkpoint is rejected instead of misread."""
    key = name.partition(".")[0]
    is_unused = key in layout.unused_keys or LOSS_MODULE.search(key)
    return key in layout.state_dict_keys or (name.endswith(".weight") and not is_unused)
