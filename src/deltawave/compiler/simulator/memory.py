"""The simulator's memory: real host addresses behind bounds, alignment and initialisation checks."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltawave.compiler.ir import BF8, BF16, BOOL, F16, F32, FP8, I32, I64, U8, Access, Buffer, DType
from deltawave.compiler.simulator.faults import KernelFault, Touch

Array = NDArray[Any]

NUMPY_TYPES: dict[DType, Any] = {
    BOOL: np.bool_,
    I32: np.int32,
    I64: np.int64,
    F16: np.float16,
    BF16: np.uint16,
    F32: np.float32,
    U8: np.uint8,
    FP8: np.uint8,
    BF8: np.uint8,
}


class Memory:
    """A global buffer, or a shared one with a copy for each workgroup."""

    def __init__(self, buffer: Buffer, cells: Array, length: int) -> None:
        self.buffer, self.cells, self.length = buffer, cells, length
        self.address = cells.ctypes.data if buffer.space == "global" else 0
        self.written = np.zeros(len(cells), bool) if buffer.space == "shared" else None
        self.touches: list[Touch] = []

    @staticmethod
    def of_argument(buffer: Buffer, address: int, size: int) -> Memory:
        cells = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), NUMPY_TYPES[buffer.dtype])
        return Memory(buffer, cells, len(cells))

    @staticmethod
    def of_workgroups(buffer: Buffer, count: int) -> Memory:
        padded = buffer.size // buffer.dtype.size
        return Memory(buffer, np.zeros(count * padded, NUMPY_TYPES[buffer.dtype]), padded)

    def overlaps(self, other: Memory) -> bool:
        return self.address < other.address + other.cells.nbytes and other.address < self.address + self.cells.nbytes

    def locate(self, code: str, access: Access, offsets: Array, workgroups: Array) -> Array:
        """The first cell of each access, once it is known to be legal."""
        name, is_shared = self.buffer.name, self.buffer.space == "shared"
        length = self.buffer.length if is_shared else self.length
        outside = (offsets < 0) | (offsets + access.width > length)
        if outside.any():
            raise KernelFault(f"out of bounds: {code} of {name} at element {offsets[outside][0]} of {length}")
        cells = offsets + workgroups * self.length if is_shared else offsets
        if (self.addresses(cells) % min(access.size, 16)).any():
            raise KernelFault(f"misaligned: {code} of {access.size} bytes of {name}")
        return cells

    def addresses(self, cells: Array) -> Array:
        return np.asarray(self.address + cells * self.buffer.dtype.size)

    def read(self, cells: Array, width: int) -> Array:
        index = cells[:, None] + np.arange(width)
        if self.written is not None and not self.written[index].all():
            raise KernelFault(f"read of unwritten shared memory in {self.buffer.name}")
        return self.cells.take(index)

    def write(self, cells: Array, values: Array) -> None:
        index = cells[:, None] + np.arange(values.shape[1])
        self.cells[index] = values
        if self.written is not None:
            self.written[index] = True
