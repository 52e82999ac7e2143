"""Contexts that tell the ops which precision to use."""

import contextlib

import jax

BFLOAT16_ALGORITHM = "BF16_BF16_F32"  # bfloat16 inputs, float32 accumulation.

_is_differentiating = jax.make_user_context(False)


def use_matmul_precision(*, bfloat16: bool) -> contextlib.AbstractContextManager:
    """Returns a context in which matmuls may round their inputs. Geometry uses no matmul."""
    if not bfloat16:
        return contextlib.nullcontext()
    return jax.default_matmul_precision(BFLOAT16_ALGORITHM)


def is_bfloat16_requested() -> bool:
    return jax.config.values["jax_default_matmul_precision"] == BFLOAT16_ALGORITHM


def use_gradient_precision() -> contextlib.AbstractContextManager:
    """Returns a context for code that will be differentiated. It saves tracing a network twice."""
    return _is_differentiating(True)


def is_gradient_precision_used() -> bool:
    return _is_differentiating.value
