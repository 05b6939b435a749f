"""The matrix instructions, `D = A B + C`, with the registers laid out as the vendors' manuals define them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from deltawave.compiler.ir import Wgmma
from deltawave.compiler.simulator.memory import Array

Layout: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
"""From a lane and an element of its operand, to the row and the column."""


class _Instruction(NamedTuple):
    lanes: int
    a: Layout
    b: Layout
    c: Layout


_INSTRUCTIONS = {
    # mma.sync.aligned.m16n8k16.row.col
    "mma.sync": _Instruction(
        lanes=32,
        a=lambda lane, i: (lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + i % 2 + i // 4 * 8),
        b=lambda lane, i: (lane % 4 * 2 + i % 2 + i // 2 * 8, lane // 4),
        c=lambda lane, i: (lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2),
    ),
    # v_mfma_f32_16x16x16
    "mfma": _Instruction(
        lanes=64,
        a=lambda lane, i: (lane % 16, lane // 16 * 4 + i),
        b=lambda lane, i: (lane // 16 * 4 + i, lane % 16),
        c=lambda lane, i: (lane // 16 * 4 + i, lane % 16),
    ),
}


def execute(name: str, a: Array, b: Array, c: Array) -> Array:
    """Each array has a row for every thread, of whole waves."""
    lanes, *layouts = _INSTRUCTIONS[name]

    def matrices(registers: Array, layout: Layout) -> Array:
        order = _row_major(layout, lanes, registers.shape[1])
        return registers.reshape(-1, len(order)).take(order, 1).reshape(-1, 16, len(order) // 16).astype(np.float64)

    product = matrices(a, layouts[0]) @ matrices(b, layouts[1]) + matrices(c, layouts[2])
    by_register = np.argsort(_row_major(layouts[2], lanes, c.shape[1]))
    return np.asarray(product.reshape(len(product), -1).take(by_register, 1).reshape(c.shape), np.float32)


@functools.cache
def _row_major(layout: Layout, lanes: int, width: int) -> Array:
    rows, columns = layout(*np.divmod(np.arange(lanes * width), width))
    return np.lexsort((columns, rows))


def ldmatrix(rows: Array, transposed: bool) -> Array:
    """Each eight lanes have read the rows of an 8 x 8 matrix. Every lane gets two elements of each."""
    matrices = rows.reshape(-1, 4, 8, 8)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    return matrices.reshape(-1, 4, 32, 2).swapaxes(1, 2).reshape(rows.shape)


def wgmma_rows(start: Array, lane: Array, tile: int, batch: Wgmma) -> Array:
    """Where a lane would point `ldmatrix` to get 16 of B's N columns, from the canonical layouts of a descriptor."""
    row, k, n = lane % 8, lane // 8 % 2, 2 * tile + lane // 16  # k and n count eights.
    eight_rows = 512 // 2
    if batch.transposed:
        offset = start + n // 4 * batch.block_stride + n % 4 * 8 + k * eight_rows + row * 32
    else:
        offset = start + n * eight_rows + row * 32 + k * 8
    return np.asarray(offset ^ (offset >> 3 & 0b11000))  # Bits 7 and 8 of the byte's address flip bits 4 and 5.
