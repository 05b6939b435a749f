"""Values of the kernel language: each lane holds a short vector, and Python's operators record operations on it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from deltawave.compiler.ir import BF8, BF16, BOOL, F16, F32, FP8, I32, I64, U8, DType, Op
from deltawave.compiler.trace import current

Number: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"
Mask: TypeAlias = "Value | bool"


class Value:
    """Scalars broadcast over vectors, i32 widens to i64, and a Python number takes the other side's type.

    Floating-point operations are never fused or reordered, so the source alone decides the bits of a result.
    """

    __slots__ = ("op",)

    def __init__(self, op: Op) -> None:
        self.op = op

    @property
    def dtype(self) -> DType:
        return self.op.dtype

    @property
    def width(self) -> int:
        return self.op.width

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is traced; use `select` or `when`")

    def __add__(self, other: Number) -> Value:
        return self if _is_int(other, 0) else elementwise("add", self, other)

    def __sub__(self, other: Number) -> Value:
        return self + -other if isinstance(other, int) else elementwise("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return elementwise("sub", other, self)

    def __mul__(self, other: Number) -> Value:
        return self if _is_int(other, 1) else elementwise("mul", self, other)

    def __floordiv__(self, other: Index) -> Value:
        """Of integers that are not negative, as is `%`."""
        return self if _is_int(other, 1) else elementwise("div", self, other)

    def __mod__(self, other: Index) -> Value:
        return constant(0, self.dtype) if _is_int(other, 1) else elementwise("rem", self, other)

    def __neg__(self) -> Value:
        return elementwise("neg", self)

    def __abs__(self) -> Value:
        return elementwise("abs", self)

    def __and__(self, other: Index) -> Value:
        return self if other is True else elementwise("and", self, other)

    def __or__(self, other: Index) -> Value:
        return self if other is False else elementwise("or", self, other)

    def __xor__(self, other: Index) -> Value:
        return self if _is_int(other, 0) else elementwise("xor", self, other)

    def __invert__(self) -> Value:
        return elementwise("xor", self, True if self.dtype is BOOL else -1)

    def __lshift__(self, other: Index) -> Value:
        return elementwise("shl", self, other)

    def __rshift__(self, other: Index) -> Value:
        """Zeros come in at the top, whatever the sign."""
        return elementwise("shr", self, other)

    def __lt__(self, other: Number) -> Value:
        return elementwise("lt", self, other, result=BOOL)

    def __le__(self, other: Number) -> Value:
        return elementwise("le", self, other, result=BOOL)

    def __gt__(self, other: Number) -> Value:
        return elementwise("lt", other, self, result=BOOL)

    def __ge__(self, other: Number) -> Value:
        return elementwise("le", other, self, result=BOOL)

    def equals(self, other: Number) -> Value:
        return elementwise("eq", self, other, result=BOOL)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __getitem__(self, index: int | slice) -> Value:
        positions = range(self.width)
        return self.take(positions[index] if isinstance(index, slice) else [positions[index]])

    def __iter__(self) -> Iterator[Value]:
        return (self[position] for position in range(self.width))

    def take(self, positions: Iterable[int]) -> Value:
        positions = tuple(positions)
        if positions == tuple(range(self.width)):
            return self
        start = 0
        for part in self.op.args if self.op.code == "concat" else ():
            if all(start <= position < start + part.width for position in positions):
                return Value(part).take(position - start for position in positions)
            start += part.width
        return emit("take", [self], self.dtype, len(positions), positions)

    def split(self, width: int) -> list[Value]:
        return [self[start : start + width] for start in range(0, self.width, width)]

    def broadcast(self, width: int) -> Value:
        if self.width not in (1, width):
            raise TypeError(f"a vector of {self.width} does not broadcast to {width}")
        return self if self.width == width else self.take([0] * width)

    def to(self, dtype: DType, *, quiet_nans: bool = False) -> Value:
        """Convert, rounding to nearest even. With `quiet_nans`, any NaN is known to have no payload below bf16."""
        if dtype is self.dtype:
            return self
        if {self.dtype, dtype} == {F16, BF16}:
            return self.to(F32).to(dtype)
        if {self.dtype, dtype} not in ({F32, F16}, {F32, BF16}, {I32, I64}, {I32, U8}):
            advice = "; use fp8.narrow or fp8.widen" * bool({self.dtype, dtype} & {FP8, BF8})
            raise TypeError(f"no conversion from {self.dtype.value} to {dtype.value}{advice}")
        return emit("convert", [self], dtype, self.width, "quiet_nans" if quiet_nans else None)

    def bitcast(self, dtype: DType) -> Value:
        """The same bytes, lowest first, as however many elements of `dtype` they make."""
        width, rest = divmod(self.width * self.dtype.size, dtype.size)
        if rest:
            raise TypeError(f"{self.width} of {self.dtype.value} make no whole number of {dtype.value}")
        return emit("bitcast", [self], dtype, width)


def emit(code: str, args: Sequence[Value] = (), dtype: DType = BOOL, width: int = 1, attr: Any = None) -> Value:
    return Value(current().emit(code, tuple(arg.op for arg in args), dtype, width, attr))


def constant(number: float, dtype: DType, width: int = 1) -> Value:
    if dtype in (I32, I64) and isinstance(number, float):
        raise TypeError(f"{number} is not an {dtype.value}")
    return emit("const", (), dtype, width, float(number) if dtype is F32 else int(number))


def as_value(number: Number, dtype: DType) -> Value:
    return number if isinstance(number, Value) else constant(number, dtype)


def scalar_argument(name: str, dtype: DType) -> Value:
    """A number given at the launch. It joins the kernel's arguments only if something reads it."""
    return emit("scalar", (), dtype, 1, name)


def elementwise(code: str, *operands: Number, result: DType | None = None) -> Value:
    args = _unify(operands)
    if args[0].dtype in (F16, BF16, FP8, BF8, U8):
        raise TypeError(f"{code} of {args[0].dtype.value}: convert to {'i32' if args[0].dtype is U8 else 'f32'} first")
    return emit(code, args, result or args[0].dtype, args[0].width)


def select(condition: Mask, if_true: Number, if_false: Number) -> Value:
    chosen = _unify((if_true, if_false), condition.width if isinstance(condition, Value) else 1)
    if not isinstance(condition, Value):
        return chosen[0 if condition else 1]
    return emit("select", [condition, *chosen], chosen[0].dtype, chosen[0].width)


def concat(parts: Iterable[Value]) -> Value:
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]
    return emit("concat", parts, parts[0].dtype, sum(part.width for part in parts))


def _unify(operands: Sequence[Number], width: int = 1) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtypes = {value.dtype for value in values} or {F32}
    if len(dtypes) > 1 and dtypes != {I32, I64}:
        raise TypeError(f"operands mix {' and '.join(sorted(dtype.value for dtype in dtypes))}")
    dtype = I64 if I64 in dtypes else dtypes.pop()
    width = max([width, *(value.width for value in values)])
    return [x.to(dtype).broadcast(width) if isinstance(x, Value) else constant(x, dtype, width) for x in operands]


def _is_int(operand: Number, number: int) -> bool:
    return isinstance(operand, int) and operand == number
