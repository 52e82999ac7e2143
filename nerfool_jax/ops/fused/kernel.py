"""Runs a block's graph as one Mosaic GPU kernel, with Hopper's `wgmma` matmuls.

Each thread block copies the matrices into shared memory once, then loops over tiles. A tile goes
from global memory to registers, and stays there until it is stored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import pallas as pl
from jax.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from nerfool_jax.ops.fused.tiles import TILE_ROW_COUNT, evaluate_graph
from nerfool_jax.ops.fused.tracing import Graph

WARPGROUP_COUNT = 2  # Per thread block. Two fill the register file.
MAX_SWIZZLE_WIDTH = 64  # In 16-bit elements.
BLOCK_COUNT = 132  # An H100's multiprocessors.


@dataclass
class _TileMemory:
    """Implements `tiles.Memory` for the tile at `rows`."""

    inputs: Sequence[Any]
    vectors: Sequence[Any]
    matrices: Sequence[Any]
    rows: Any

    def load_input(self, index: int, view: int) -> Array:
        source = self.inputs[index].at[view, self.rows]
        layout = plgpu.Layout.WGMMA if source.ndim == 2 else plgpu.Layout.WGMMA.reduce(1)
        return plgpu.load(source, layout=layout, optimized=False).astype(jnp.float32)

    def load_vector(self, index: int) -> Array:
        source = self.vectors[index]
        if source.shape == (1,):
            return source[0]
        vector = plgpu.load(source, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
        return jax.lax.broadcast_in_dim(vector, (TILE_ROW_COUNT, len(vector)), (1,))

    def multiply(self, x: Array, matrix_index: int) -> Array:
        matrix = self.matrices[matrix_index]
        x = plgpu.layout_cast(x.astype(matrix.dtype), plgpu.Layout.WGMMA)

        def accumulate(accumulator: Any) -> Array:
            plgpu.wgmma(accumulator, x, matrix)
            return accumulator[...]

        shape = TILE_ROW_COUNT, matrix.shape[1]
        return pl.run_scoped(accumulate, plgpu.WGMMAAccumulatorRef(shape, jnp.float32))


def _allocate_matrix(matrix: Array) -> Any:
    """`wgmma` reads a swizzled matrix, and the swizzle's width must divide both of its sides."""
    width = math.gcd(*matrix.shape, MAX_SWIZZLE_WIDTH)
    swizzle = plgpu.SwizzleTransform(width * matrix.dtype.itemsize)  # type: ignore[abstract]
    transforms = plgpu.TilingTransform((8, width)), swizzle  # type: ignore[abstract]
    return plgpu.SMEM(matrix.shape, matrix.dtype, transforms=transforms)


def run_kernel(
    graph: Graph, inputs: list[Array], output_shapes: list[jax.ShapeDtypeStruct], interpret: bool
) -> list[Array]:
    """Evaluates `graph`, whose parameters are padded, on inputs of shape (views, rows[, width]).

    `TILE_ROW_COUNT` must divide the rows. `interpret` simulates the GPU, slowly, on a CPU.
    """
    tile_count = inputs[0].shape[1] // TILE_ROW_COUNT
    block_count = min(BLOCK_COUNT, -(-tile_count // WARPGROUP_COUNT))
    worker_count = block_count * WARPGROUP_COUNT

    def process_tiles(operands: Any, outputs: Any, shared_matrices: Any, barrier: Any) -> None:
        sources, vectors, matrices = operands
        warpgroup = jax.lax.axis_index("warpgroup")

        @pl.when(warpgroup == 0)
        def _copy_matrices() -> None:
            for matrix, shared_matrix in zip(matrices, shared_matrices, strict=True):
                plgpu.copy_gmem_to_smem(matrix, shared_matrix, barrier)

        plgpu.barrier_wait(barrier)
        worker = jax.lax.axis_index("block") * WARPGROUP_COUNT + warpgroup

        @pl.loop(0, (tile_count - worker + worker_count - 1) // worker_count)
        def _process_tile(iteration: Array) -> None:
            rows = pl.ds((worker + iteration * worker_count) * TILE_ROW_COUNT, TILE_ROW_COUNT)
            values = evaluate_graph(graph, _TileMemory(sources, vectors, shared_matrices, rows))
            for output, value in zip(outputs, values, strict=True):
                plgpu.store(output.at[rows], value.astype(output.dtype), optimized=False)

    def run_thread_block(*references: Any) -> None:
        count = len(leaves)
        process_tiles(
            jax.tree.unflatten(structure, references[:count]),
            references[count : count + len(output_shapes)],
            *references[-2:],
        )

    leaves, structure = jax.tree.flatten((inputs, graph.vectors, graph.matrices))
    return plgpu.kernel(
        run_thread_block,
        out_type=output_shapes,
        scratch_types=[
            list(map(_allocate_matrix, graph.matrices)),
            plgpu.Barrier(num_arrivals=len(graph.matrices)),
        ],
        grid=(block_count,),
        grid_names=("block",),
        num_threads=WARPGROUP_COUNT,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(*leaves)
