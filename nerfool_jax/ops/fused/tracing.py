"""Traces a per-sample block into a graph over tiles, which have one row per sample.

Whatever depends only on the parameters, such as folded weights, is computed outside the graph.
Broadcasts and reshapes vanish: a node is a scalar, a column or a matrix, either per view or shared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from nerfool_jax.ops import layers
from nerfool_jax.ops.dispatch import TILE_OPS_NAME, use_internal_ops
from nerfool_jax.ops.unrolled import sum_unrolled

ROW_COUNT = 1009  # A prime that is no width, so it identifies the sample axis while tracing.
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
# Booleans are 0 or 1, and all values are float32.
IDENTITIES = {
    "broadcast_in_dim",
    "convert_element_type",
    "reshape",
    "slice",
    "squeeze",
    "stop_gradient",
}
REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max"}


class UnsupportedBlockError(Exception):
    """The block has an operation or a size that a kernel cannot hold."""


@dataclass(eq=False)
class Node:
    """`operation` is a JAX primitive's name, or one of those that `tiles.evaluate_graph` lists."""

    operation: str
    operands: tuple[Any, ...]  # Nodes and Python numbers.
    width: int  # The channel count.
    view_count: int  # 1 if all views share the value.
    index: int = 0  # Of an input, a vector or a matrix; or an exponent.


@dataclass
class Graph:
    """A traced block, and the values of its parameters."""

    outputs: list[Node] = field(default_factory=list)
    matrices: list[Array] = field(default_factory=list)
    vectors: list[Array] = field(default_factory=list)


@layers.dense.register(TILE_OPS_NAME)
def dense(
    inputs: Sequence[Array],
    kernel: Array,
    bias: Array | None = None,
    *,
    scale: Array | None = None,
    split_indices: Sequence[int] = (),
) -> list[Array]:
    """One matmul per input and output, since registers cannot be concatenated or sliced freely."""
    blocks = jnp.split(kernel, np.cumsum([x.shape[-1] for x in inputs])[:-1])
    outputs = []
    for start, stop in pairwise([0, *split_indices, kernel.shape[1]]):
        y = sum_unrolled(x @ block[:, start:stop] for x, block in zip(inputs, blocks, strict=True))
        y = y if scale is None else y * scale[..., None]
        outputs.append(y if bias is None else y + bias[start:stop])
    return outputs


def trace_block(function: Callable[..., Any], params: Any, inputs: Sequence[Array]) -> Graph:
    """Returns the graph of `function(params, *inputs)`. See `ops.fuse_samples` for the shapes."""
    shapes = [
        jax.ShapeDtypeStruct((*x.shape[:-3], ROW_COUNT, 1, x.shape[-1]), _widen(x.dtype))
        for x in inputs
    ]
    with use_internal_ops(TILE_OPS_NAME):
        traced = jax.make_jaxpr(lambda *inputs: function(params, *inputs))(*shapes)
    nodes = [
        Node("input", (), x.shape[-1], len(x) if x.ndim == 4 else 1, index)
        for index, x in enumerate(inputs)
    ]
    graph = Graph()
    graph.outputs = _trace_equations(graph, traced, nodes)
    return graph


def _widen(dtype: Any) -> Any:
    return dtype if dtype == jnp.bool else jnp.float32


def _trace_equations(graph: Graph, closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        operands, name = list(map(read, equation.invars)), equation.primitive.name
        if name in CALLS:
            results = _trace_equations(graph, equation.params[CALLS[name]], operands)
        elif any(isinstance(operand, Node) for operand in operands):
            if equation.primitive.multiple_results:
                raise UnsupportedBlockError(name)
            results = [_trace_equation(graph, equation, operands)]
        elif name in IDENTITIES and ROW_COUNT in equation.outvars[0].aval.shape:
            results = operands
        else:
            with jax.ensure_compile_time_eval():  # Keeps the block's literals out of memory.
                result = equation.primitive.bind(*operands, **equation.params)
            results = result if equation.primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _trace_equation(graph: Graph, equation: Any, operands: list[Any]) -> Node:
    name, (x, *others), shape = equation.primitive.name, operands, equation.invars[0].aval.shape
    if name in IDENTITIES and _keeps_values(equation):
        return x
    if name == "dot_general":
        return _trace_matmul(graph, x, others[0])
    if name in REDUCTIONS:
        axes, row_axis = equation.params["axes"], shape.index(ROW_COUNT)
        if axes == (0,) and row_axis == 1:
            return Node("pool", (x, REDUCTIONS[name], shape[0]), x.width, 1)
        if name == "reduce_sum" and axes == (row_axis + 2,) and x.width == shape[-1] > 1:
            return Node("sum", (x,), 1, x.view_count)
        raise UnsupportedBlockError(f"{name} over axes {axes} of {shape}")
    nodes = [_to_operand(graph, operand) for operand in operands]
    if name == "select_n" and not isinstance(nodes[0], Node):
        return nodes[1 + int(nodes[0])]
    width, view_count = (
        max(getattr(node, size, 1) for node in nodes) for size in ("width", "view_count")
    )
    return Node(name, tuple(nodes), width, view_count, equation.params.get("y", 0))


def _keeps_values(equation: Any) -> bool:
    """Whether an equation in `IDENTITIES` only broadcasts, changes unit axes or widens."""
    source, result = equation.invars[0].aval, equation.outvars[0].aval
    if equation.primitive.name == "broadcast_in_dim":
        return True
    source_sizes, result_sizes = ([n for n in x.shape if n > 1] for x in (source, result))
    return source_sizes == result_sizes and result.dtype in (source.dtype, jnp.float32)


def _trace_matmul(graph: Graph, x: Node, kernel: Array) -> Node:
    """A single row or column would waste a tensor core, so it is an elementwise product."""
    row_count, width = kernel.shape
    if row_count > 1 and width > 1:
        graph.matrices.append(kernel)
        return Node("matmul", (x,), width, x.view_count, len(graph.matrices) - 1)
    product = Node("mul", (x, _to_operand(graph, kernel.ravel())), kernel.size, x.view_count)
    return product if row_count == 1 else Node("sum", (product,), 1, x.view_count)


def _to_operand(graph: Graph, value: Any) -> Any:
    """Returns a node or a number. A parameter may vary only along the channels."""
    if isinstance(value, Node):
        return value
    if not isinstance(value, jax.core.Tracer) and np.size(value) == 1:
        return float(np.asarray(value).item())
    if value.size != (value.shape[-1] if value.ndim else 1) or value.size == ROW_COUNT:
        raise UnsupportedBlockError(f"a parameter of shape {value.shape}")
    graph.vectors.append(jnp.ravel(value).astype(jnp.float32))
    return Node("vector", (), value.size, 1, len(graph.vectors) - 1)
