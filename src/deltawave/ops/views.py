"""A tensor's layout and place, and what a kernel may assume of it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from deltawave.compiler.ir import DType
from deltawave.compiler.tensor import Operand

ALIGNMENT = 16


@dataclass(frozen=True)
class View:
    label: str
    """The user's name for it."""
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    """0 for an output that has yet to be allocated."""

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        return (1 + sum((size - 1) * stride for size, stride in self.axes)) * self.dtype.size

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def unsqueeze(self, axis: int) -> View:
        return self._with_axes([*self.axes[:axis], (1, 0), *self.axes[axis:]])

    def unflatten(self, axis: int, outer: int, inner: int) -> View:
        stride = self.strides[axis]
        return self._with_axes([*self.axes[:axis], (outer, stride * inner), (inner, stride), *self.axes[axis + 1 :]])

    def swap(self, first: int, second: int) -> View:
        axes = self.axes
        axes[first], axes[second] = axes[second], axes[first]
        return self._with_axes(axes)

    def _with_axes(self, axes: list[tuple[int, int]]) -> View:
        return replace(self, shape=tuple(size for size, _ in axes), strides=tuple(stride for _, stride in axes))

    @property
    def is_aligned(self) -> bool:
        """Whether every stretch of adjacent elements starts on a 16-byte boundary."""
        stretch, jumps = 1, [self.address]
        for size, stride in sorted((axis for axis in self.axes if axis[0] > 1), key=lambda axis: axis[1]):
            if stride == stretch:
                stretch *= size
            else:
                jumps.append(stride * self.dtype.size)
        return all(jump % ALIGNMENT == 0 for jump in jumps)


def weight_operand(view: View) -> Operand:
    """A weight's layout never changes with the batch, so all of it is compiled in."""
    return Operand(view.dtype, tuple(stride if size > 1 else 0 for size, stride in view.axes), view.is_aligned)


def pool_operand(view: View) -> Operand:
    """The strides within a slot are compiled in. A larger one would change with the number of slots."""
    slot_stride = view.strides[0]
    inner = (0 if size == 1 else stride if stride < slot_stride else None for size, stride in view.axes[1:])
    as_if_several = replace(view, shape=(max(2, view.shape[0]), *view.shape[1:]))
    return Operand(view.dtype, (None, *inner), as_if_several.is_aligned)


def input_operand(view: View, *, is_vector: bool, dense: bool) -> Operand:
    """An input's layout may change with the batch, so there are just two forms: dense, and anything."""
    last = 1 if is_vector and dense else None
    return Operand(view.dtype, (*[None] * (len(view.shape) - 1), last), aligned=is_vector and dense, compact=dense)


def is_dense(view: View, *, is_vector: bool, needs_alignment: bool) -> bool:
    return view.span < 1 << 31 and (not is_vector or has_vectors(view, needs_alignment))


def has_vectors(view: View, needs_alignment: bool) -> bool:
    jumps = [view.address, *(stride * view.dtype.size for size, stride in view.axes[:-1] if size > 1)]
    return view.strides[-1] == 1 and not (needs_alignment and any(jump % ALIGNMENT for jump in jumps))
