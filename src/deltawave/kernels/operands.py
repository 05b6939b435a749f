"""What an operand table is. From one come a call's checks, its plan's key, its kernels' arguments, its torch operator,
the versions that it bumps, and its manifest. `layer/operands.py` has the layer's."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from deltawave.compiler.ir import BF16, F16, F32, I32, I64, DType
from deltawave.compiler.tensor import Operand
from deltawave.kernels.formula import Formula

ALIGNMENT = 16
FLOATS, INTEGERS = (BF16, F16, F32), (I32, I64)
SIZES = "rows", "tokens", "slots", "snapshots", "snapshot_slots"
"""The axes whose length no plan depends on."""
MERGED = {"Hv": ("Hk", "G"), "Hv*D": ("Hv", "D")}
"""A caller's axis that a kernel may see as two."""

Form: TypeAlias = tuple[str, ...]
"""The names of a tensor's axes."""
_Stride = TypeVar("_Stride", int, Formula)


@dataclass(frozen=True)
class OperandSpec:
    name: str
    """Kernels and manifests know it by this."""
    argument: str
    """Where a call has it, such as `gate.A_log`."""
    axes: str
    """As kernels see them. One that the caller's form lacks has stride 0."""
    role: Literal["vectors", "scalars", "weights", "pool"]
    """The strides of weights and within a pool's slots are compiled in. Vectors are read along their last axis."""
    types: tuple[DType, ...] = FLOATS
    written: bool = False
    optional: bool = False
    forms: tuple[str, ...] = ()
    """The axes that a caller may give it, if not the kernels'. `*` stands for the call's leading axes."""
    may_overlap_itself: bool = False

    @property
    def part(self) -> str:
        return self.argument.rpartition(".")[0]

    def forms_for(self, leading: str) -> list[Form]:
        return [tuple(x.replace("*", leading, x[0] == "*").split()) for x in self.forms or [self.axes]]


class Option(NamedTuple):
    """An argument that is no tensor."""

    name: str
    argument: str
    schema: Literal["bool", "SymInt", "float", "str"]
    default: object = None


@dataclass(frozen=True)
class OperandTable:
    operands: Sequence[OperandSpec]
    """In the order of the kernels' arguments."""
    options: Sequence[Option]
    anchor: str = ""
    """The operand whose rank says what `*` stands for."""
    leading: Mapping[tuple[int, bool], str] = field(default_factory=dict)
    """By that rank, and by whether there is `cu_seqlens`."""

    def __getitem__(self, name: str) -> OperandSpec:
        return next(spec for spec in self.operands if spec.name == name)

    @functools.cached_property
    def names(self) -> list[str]:
        return [spec.name for spec in self.operands]

    @property
    def rows(self) -> list[OperandSpec | Option]:
        return [*self.operands, *self.options]

    @functools.cached_property
    def parts(self) -> list[str]:
        """The arguments that hold several others, such as `gate`."""
        paths = (x.argument for x in self.rows)
        return list(dict.fromkeys(path.partition(".")[0] for path in paths if "." in path))

    def options_of(self, part: str) -> list[Option]:
        """Those of the part "" are the call's own."""
        return self._options_by_part[part]

    @functools.cached_property
    def _options_by_part(self) -> dict[str, list[Option]]:
        return {part: [x for x in self.options if x.argument.rpartition(".")[0] == part] for part in ("", *self.parts)}


def split_axis(axis: str) -> tuple[str, int]:
    """`rows+1` is one longer than `rows`."""
    name, offset = re.fullmatch(r"(.*?)([+-]\d|)", axis).groups()  # type: ignore[union-attr]
    return name, int(offset or 0)


@dataclass(frozen=True)
class View:
    """Where one call's operand lies."""

    spec: OperandSpec
    dtype: DType
    form: Form
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int = 0

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        return 0 if 0 in self.shape else (1 + sum((size - 1) * stride for size, stride in self.axes)) * self.dtype.size

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def has_vectors(self) -> bool:
        return self.spec.role == "vectors" and self.spec.axes.split()[-1] in self.form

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

    def for_kernels(self, strides: Sequence[_Stride], sizes: Mapping[str, int]) -> list[_Stride | int]:
        """From strides along its own axes to those along the kernels'."""
        found = dict(zip(self.form, strides, strict=True))
        for axis in found.keys() & MERGED.keys():
            outer, inner = MERGED[axis]
            found |= {outer: found[axis] * sizes.get(inner, 1), inner: found[axis]}
        return [found.get(axis, 0) if axis in SIZES or sizes.get(axis) != 1 else 0 for axis in self.spec.axes.split()]

    def operand(self, sizes: Mapping[str, int], *, vectors: bool = True) -> Operand:
        """What a kernel may assume, if the call's inputs are dense."""
        strides = self.for_kernels([stride * (size > 1) for size, stride in self.axes], sizes)
        if self.spec.role == "weights":
            return Operand(self.dtype, tuple(strides), self.is_aligned)
        if self.spec.role == "pool":  # A stride above the slots' would change with their number.
            inner = (stride if not stride or stride < self.strides[0] else None for stride in strides[1:])
            return Operand(self.dtype, (None, *inner), replace(self, shape=(2, *self.shape[1:])).is_aligned)
        last = 1 if vectors and self.has_vectors else None
        return Operand(self.dtype, (*[None] * (len(strides) - 1), last), aligned=bool(last), compact=True)
