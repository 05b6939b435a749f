"""Strided views of memory, through which kernels load and store."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias, get_args

from deltawave.compiler.control import opaque
from deltawave.compiler.ir import BOOL, I32, I64, Access, Buffer, DType, Hint
from deltawave.compiler.trace import current
from deltawave.compiler.values import (
    Holder,
    Index,
    Mask,
    Number,
    Value,
    as_scalar,
    as_value,
    concat,
    constant,
    emit,
    scalar_argument,
)

Key: TypeAlias = "Index | slice | tuple[Index | slice, ...]"

_HINTS = get_args(Hint)


@dataclass(frozen=True)
class Operand:
    """What is known of a tensor argument when its kernel is compiled."""

    dtype: DType
    strides: tuple[int | None, ...]
    """In elements. None is given at the launch, as the scalar `stride_name(tensor, axis)`."""
    aligned: bool = False
    """Each stretch of adjacent elements starts on a 16-byte boundary."""
    compact: bool = False
    """Every offset fits in 32 bits."""


def stride_name(tensor: str, axis: int) -> str:
    return f"{tensor}_stride{axis}"


@dataclass(frozen=True, eq=False)
class Tensor(Holder):
    """Indexing drops leading axes. An offset's constant part is kept apart, to become an immediate displacement."""

    _how_to_read = "load()"

    buffer: Buffer
    strides: tuple[Index, ...]
    aligned: bool
    offset_type: DType
    offset: Index = 0
    displacement: int = 0
    sizes: tuple[Index, ...] | None = None
    """Only a user's arguments know theirs."""

    @staticmethod
    def argument(name: str, operand: Operand) -> Tensor:
        buffer = Buffer(name, operand.dtype)
        current().buffers.append(buffer)
        offset_type = I32 if operand.compact else I64
        strides = tuple(
            scalar_argument(stride_name(name, axis), offset_type) if stride is None else stride
            for axis, stride in enumerate(operand.strides)
        )
        return Tensor(buffer, strides, operand.aligned or not current().target.is_gpu, offset_type)

    @staticmethod
    def shared(name: str, dtype: DType, *shape: int) -> Tensor:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier() and isinstance(dtype, DType)):
            raise TypeError('a shared tensor needs a name and a type, as in `Tensor.shared("tile", F32, 32, 33)`')
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise TypeError(f"{name} has the sizes {shape}; each needs to be an int that is known while tracing")
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Tensor(Buffer(name, dtype, "shared", math.prod(shape)), strides, aligned=True, offset_type=I32)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[Index, ...]:
        if self.sizes is None:
            raise TypeError(f"this view of {self.buffer.name} has no known shape; an argument has, until it is sliced")
        return self.sizes

    @property
    def transposed(self) -> Tensor:
        return replace(self, strides=self.strides[::-1], sizes=self.sizes and self.sizes[::-1])

    @property
    def flattened(self) -> Tensor:
        """Only of a tensor without gaps."""
        return replace(self, strides=(1,), sizes=None)

    def __getitem__(self, key: Key) -> Tensor:
        view, indices = self, key if isinstance(key, tuple) else (key,)
        for position, index in enumerate(indices, 1):
            start = (0 if index.start is None else index.start) if isinstance(index, slice) else index
            if isinstance(start, int) and start < 0:
                raise IndexError(f"the index is {start}; a kernel's tensor has no known end to count from")
            if not isinstance(index, slice):
                view = replace(view.starting_at(start), strides=view.strides[1:], sizes=view.sizes and view.sizes[1:])
            elif position == len(indices) and index.stop is None and index.step is None:
                view = view.starting_at(start)
            else:
                raise IndexError("a slice comes last and has only a start, as in `x[row, start:].load(width)`")
        return view

    def __setitem__(self, key: Key, value: Number) -> None:
        view, last = self[key], key[-1] if isinstance(key, tuple) and key else key
        view._require_indexed(axes_left=isinstance(last, slice))
        view.store(value)

    def starting_at(self, index: Index) -> Tensor:
        """`self[index:]`."""
        if not self.strides:
            raise IndexError(f"{self.buffer.name} has no axis left; for a vector, write `x[start:]`, not `x[start]`")
        stride = self.strides[0]
        variable, fixed = _split_constant(index)
        offset, displacement = self.offset, self.displacement
        if variable is not None and (isinstance(stride, Value) or stride):
            offset = offset + variable.to(self.offset_type) * stride
        if isinstance(stride, int):
            displacement += fixed * stride
        elif fixed:
            offset = offset + stride * fixed
        return replace(self, offset=offset, displacement=displacement, sizes=None)

    @property
    def anchored(self) -> Tensor:
        """For views that step on from here. LLVM would take their offsets apart, and keep each one's in registers."""
        return replace(self, offset=opaque(self.offset))

    def has_strides(self, *strides: int) -> bool:
        return all(isinstance(stride, int) for stride in self.strides) and self.strides == strides

    def load(self, width: int = 1, *, mask: Mask = True, hint: Hint = "default") -> Value:
        """The first `width` elements, zero where `mask` is false.

        Unless the trace is guarded, their index has to be a multiple of `width`.
        """
        return concat(view._load(run, mask, hint) for view, run in self._runs(width))

    def store(self, value: Number, *, mask: Mask = True, hint: Hint = "default") -> None:
        start, value = 0, as_value(value, self.dtype)
        for view, run in self._runs(value.width):
            view._access("store", run, mask, hint, value[start : start + run].to(self.dtype))
            start += run

    def copy_from(self, source: Tensor, width: int, *, mask: Mask = True) -> None:
        """`self.store(source.load(width, mask=mask))` into shared memory. It may take until `await_copies`."""
        if source.dtype is self.dtype:
            self.copy_bits_from(source, width, mask=mask)
        else:
            self.store(source.load(width, mask=mask))

    def copy_bits_from(self, source: Tensor, width: int, *, mask: Mask = True) -> None:
        """The same for the bytes of `width` of the source's elements, whatever type this tensor has."""
        runs, size = source._runs(width), source.dtype.size
        if not current().target.copies_async or not (runs[0][1] * size == 16 or width * size == 4 == size):
            self.store(source.load(width, mask=mask).bitcast(self.dtype))
            return
        for pair in zip(runs, self._runs(width * size // self.dtype.size), strict=True):
            offsets = (as_value(x.offset, x.offset_type) for x, _ in pair)
            accesses = tuple(Access(x.buffer, x.displacement, run) for x, run in pair)
            emit("copy", [*offsets, as_scalar("the mask", mask, BOOL)], attr=accesses)

    def arrive(self, expected: int, *, mask: Mask) -> Value:
        """Count this workgroup in, at an i32 that returns to zero with the last of `expected`. True for that one.

        One thread calls it, after a barrier. What the others loaded and used before theirs, the last may overwrite.
        """
        operands = [
            as_value(self.offset, self.offset_type),
            as_scalar("the mask", mask, BOOL),
            constant(expected - 1, I32),
        ]
        return emit("arrive", operands, I32, 1, Access(self.buffer, self.displacement, 1)) == expected - 1

    def prefetch(self, count: int = 1, *, mask: Mask = True) -> None:
        """Ask for `count` adjacent elements to be brought near. It may do nothing."""
        self._access("prefetch", count, mask, "default")

    def prefetch_line(self, *, mask: Mask = True) -> None:
        """Ask for the line of this element to be brought as far as the L2 cache. It may do nothing."""
        self._access("prefetch", 1, mask, "uncached")

    def _runs(self, width: int) -> list[tuple[Tensor, int]]:
        """Split `width` elements into the widest accesses that the layout and the target allow."""
        if not isinstance(width, int) or width < 1:
            raise ValueError(f"the width is {width!r}; it needs to be a positive int")
        self._require_indexed(axes_left=1)
        if width == 1:
            return [(self, 1)]
        trace, target, run = current(), current().target, 1
        if self.aligned and self.has_strides(1) and self.dtype is not BOOL:  # LLVM would pack bools into bits.
            run = math.gcd(width, target.vector_bytes // self.dtype.size) if target.is_gpu else width
        if trace.guarded:
            offset = as_value(self.offset, self.offset_type).op
            run = math.gcd(run, self.displacement, trace.ranges.factor(offset))
        return [(self.starting_at(start), run) for start in range(0, width, run)]

    def _require_indexed(self, axes_left: int) -> None:
        """PyTorch would take all of the other axes, and an access takes only their first element."""
        if current().guarded and (missing := len(self.strides) - axes_left) > 0:
            raise IndexError(f"{self.buffer.name} needs an index for each axis, and lacks {missing}")

    def _load(self, width: int, mask: Mask, hint: Hint) -> Value:
        if current().prefetching:
            self.prefetch(mask=mask)
            return constant(0, self.dtype, width)
        return self._access("load", width, mask, hint)

    def _access(self, code: str, width: int, mask: Mask, hint: Hint, *stored: Value) -> Value:
        if hint not in _HINTS:
            raise ValueError(f"the hint is {hint!r}; it needs to be one of {', '.join(_HINTS)}")
        operands = [as_value(self.offset, self.offset_type), as_scalar("the mask", mask, BOOL), *stored]
        result = (self.dtype, width) if code == "load" else (BOOL, 1)
        return emit(code, operands, *result, Access(self.buffer, self.displacement, width, hint))


@contextmanager
def prefetching() -> Iterator[None]:
    """Turn each load into a prefetch, so that the code that reads a kernel's inputs can also announce them."""
    current().prefetching = True
    yield
    current().prefetching = False


def _split_constant(index: Index) -> tuple[Value | None, int]:
    if isinstance(index, int):
        return None, index
    if not isinstance(index, Value) or index.dtype not in (I32, I64) or index.width > 1:
        raise TypeError("an index needs to be an int, or one i32 or i64")
    op, fixed = index.op, 0
    while op.code == "add" and op.args[1].code == "const":
        op, fixed = op.args[0], fixed + op.args[1].attr
    return (None, fixed + op.attr) if op.code == "const" else (Value(op), fixed)
