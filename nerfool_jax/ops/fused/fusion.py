"""`fuse_samples` under `gpu_fused`: pads the arrays into tiles, and runs the block's graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax.ops import execution
from nerfool_jax.ops.fused.tiles import TILE_ROW_COUNT, align_width, check_graph, evaluate_graph
from nerfool_jax.ops.fused.tracing import Graph, UnsupportedBlockError, trace_block
from nerfool_jax.ops.gpu.precision import cast_activations, get_activation_dtype
from nerfool_jax.ops.precision import is_gradient_precision_used
from nerfool_jax.runtime.profile import get_profile

MAX_SHARED_MEMORY_BYTES = 224 * 1024  # Of Hopper's 227 KiB. The rest is for barriers and sums.
MAX_MATRIX_WIDTH = 256  # Of one `wgmma`, and of either side of a copy into shared memory.


@execution.fuse_samples.register("gpu_fused")
def fuse_samples(function: Callable[..., Any], params: Any, *inputs: Array) -> list[Array]:
    """There is no backward kernel, so gradients, like oversized blocks, use the `gpu` ops."""
    if is_gradient_precision_used():
        return function(params, *inputs)
    try:
        graph = _pad_parameters(trace_block(function, params, inputs))
        check_graph(graph)
    except UnsupportedBlockError:
        return function(params, *inputs)
    sample_shape = jnp.broadcast_shapes(*(x.shape[-3:-1] for x in inputs))
    row_count = -(-math.prod(sample_shape) // TILE_ROW_COUNT) * TILE_ROW_COUNT
    tiled_inputs = [_to_rows(x, sample_shape, row_count) for x in inputs]
    output_shapes = [
        jax.ShapeDtypeStruct((row_count, align_width(node.width)), get_activation_dtype())
        if node.width > 1
        else jax.ShapeDtypeStruct((row_count,), jnp.float32)
        for node in graph.outputs
    ]
    outputs = _run_graph(graph, tiled_inputs, output_shapes)
    return [
        y.reshape(row_count, -1)[: math.prod(sample_shape), : node.width].reshape(*sample_shape, -1)
        for y, node in zip(outputs, graph.outputs, strict=True)
    ]


def _pad_parameters(graph: Graph) -> Graph:
    def pad_widths(x: Array) -> Array:
        return jnp.pad(x, [(0, align_width(size) - size if size > 1 else 0) for size in x.shape])

    matrices = [pad_widths(cast_activations(matrix)) for matrix in graph.matrices]
    byte_count = sum(matrix.size * matrix.dtype.itemsize for matrix in matrices)
    width = max((max(matrix.shape) for matrix in matrices), default=0)
    if byte_count > MAX_SHARED_MEMORY_BYTES or not 0 < width <= MAX_MATRIX_WIDTH:
        raise UnsupportedBlockError(f"matrices of {byte_count} bytes, and up to {width} wide")
    return replace(graph, matrices=matrices, vectors=list(map(pad_widths, graph.vectors)))


def _to_rows(x: Array, sample_shape: tuple[int, ...], row_count: int) -> Array:
    """Returns float32 (views, rows) for one channel, or else 16-bit (views, rows, width)."""
    width = x.shape[-1]
    x = jnp.broadcast_to(x, (*x.shape[:-3], *sample_shape, width))
    x = x.reshape(-1, math.prod(sample_shape), width)
    margins = (0, 0), (0, row_count - x.shape[1])
    if width == 1:
        return jnp.pad(x[..., 0].astype(jnp.float32), margins)
    return jnp.pad(cast_activations(x), (*margins, (0, align_width(width) - width)))


def _run_graph(graph: Graph, inputs: list[Array], output_shapes: list[Any]) -> Sequence[Array]:
    if (mode := get_profile().kernel_mode) != "emulated":
        from nerfool_jax.ops.fused.kernel import run_kernel  # Pallas is slow to import.

        return run_kernel(graph, inputs, output_shapes, interpret=mode == "interpreted")
    outputs = evaluate_graph(graph, _ArrayMemory(graph, inputs))
    return [y.astype(shape.dtype) for y, shape in zip(outputs, output_shapes, strict=True)]


@dataclass
class _ArrayMemory:
    """Implements `tiles.Memory` in XLA, with all rows as one tile, and the kernel's rounding."""

    graph: Graph
    inputs: list[Array]

    def load_input(self, index: int, view: int) -> Array:
        return self.inputs[index][view].astype(jnp.float32)

    def load_vector(self, index: int) -> Array:
        vector = self.graph.vectors[index]
        return vector[0] if len(vector) == 1 else vector[None]

    def multiply(self, x: Array, matrix_index: int) -> Array:
        matrix = self.graph.matrices[matrix_index]
        return jnp.matmul(
            x.astype(matrix.dtype), matrix, precision="default", preferred_element_type=jnp.float32
        )
