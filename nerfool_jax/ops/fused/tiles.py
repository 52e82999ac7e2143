"""Evaluates a block's graph on one tile of samples, inside a kernel or as plain XLA."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax.ops.fused.tracing import Graph, Node, UnsupportedBlockError

TILE_ROW_COUNT = 64  # Of one `wgmma`.
WIDTH_ALIGNMENT = 16  # Of a tensor core's contraction, in 16-bit elements.

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": jnp.maximum,
    "exp": jnp.exp,
    "rsqrt": jax.lax.rsqrt,
    "square": lambda x: x * x,
    "expm1": lambda x: jnp.exp(x) - 1,  # In float32 this has more digits than a 16-bit result.
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "gt": lambda x, y: jnp.where(x > y, 1.0, 0.0),
    "select_n": lambda condition, false, true: jnp.where(condition > 0, true, false),
}
STRUCTURAL_OPERATIONS = ("input", "vector", "matmul", "pool", "sum", "integer_pow")


class Memory(Protocol):
    """Values are float32: (rows,) for a width of 1, or else (rows, `align_width(width)`)."""

    def load_input(self, index: int, view: int) -> Array: ...

    def load_vector(self, index: int) -> Array:
        """Returns a scalar for a width of 1, or else the vector repeated in every row."""

    def multiply(self, x: Array, matrix_index: int) -> Array: ...


def align_width(width: int) -> int:
    """Returns `width` with its padding. A matrix's padding is zero, so other padding is ignored."""
    return -(-width // WIDTH_ALIGNMENT) * WIDTH_ALIGNMENT


def check_graph(graph: Graph) -> None:
    """Raises `UnsupportedBlockError` unless `evaluate_graph` supports every node."""

    @functools.cache
    def check_node(node: Node) -> None:
        operands = [operand for operand in node.operands if isinstance(operand, Node)]
        if node.operation == "sum" and operands[0].width % WIDTH_ALIGNMENT:
            # Only a product with a vector has zero padding.
            if not any(getattr(x, "operation", "") == "vector" for x in operands[0].operands):
                raise UnsupportedBlockError(f"a sum over {operands[0].width} channels")
        elif node.operation not in {*ELEMENTWISE, *STRUCTURAL_OPERATIONS}:
            raise UnsupportedBlockError(node.operation)
        for operand in operands:
            check_node(operand)

    for output in graph.outputs:
        check_node(output)


def evaluate_graph(graph: Graph, memory: Memory) -> list[Array]:
    """Returns the outputs. It goes depth first, one view at a time, to hold few values at once."""

    def evaluate(node: Any, view: int) -> Any:
        return compute(node, view % node.view_count) if isinstance(node, Node) else node

    @functools.cache
    def compute(node: Node, view: int) -> Array:
        match node.operation, node.operands:
            case "input", _:
                return memory.load_input(node.index, view)
            case "vector", _:
                return memory.load_vector(node.index)
            case "matmul", (x,):
                return memory.multiply(evaluate(x, view), node.index)
            case "pool", (x, operation, view_count):
                views = (evaluate(x, index) for index in range(view_count))
                return functools.reduce(ELEMENTWISE[operation], views)
            case "sum", (x,):
                return evaluate(x, view).sum(axis=1)
            case "integer_pow", (x,):
                return evaluate(x, view) ** node.index
        values = [evaluate(operand, view) for operand in node.operands]
        if node.width > 1:
            values = [_broadcast_column(value, align_width(node.width)) for value in values]
        return ELEMENTWISE[node.operation](*values)

    return [evaluate(output, 0) for output in graph.outputs]


def _broadcast_column(value: Any, width: int) -> Any:
    if jnp.ndim(value) != 1:
        return value
    return jax.lax.broadcast_in_dim(value, (len(value), width), (0,))
