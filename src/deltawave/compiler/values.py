"""Values of the kernel language: each lane holds a short vector, and Python's operators record operations on it."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias

from deltawave.compiler.ir import BF8, BF16, BOOL, F16, F32, FP8, I32, I64, U8, DType, Op
from deltawave.compiler.ranges import known_elements
from deltawave.compiler.source import users_line
from deltawave.compiler.trace import current

Number: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"
Mask: TypeAlias = "Value | bool"

_INTEGERS, _NUMBERS, _BITS = (I32, I64), (I32, I64, F32), (I32, I64, BOOL)
_HALVES = (F16, BF16)
_TAKES: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys(("add", "sub", "mul", "neg", "lt", "le"), _NUMBERS),
    **dict.fromkeys(("div", "rem", "shl", "shr"), _INTEGERS),
    **dict.fromkeys(("and", "or", "xor"), _BITS),
    **dict.fromkeys(("abs", "fma", "exp2", "rcp", "rsqrt", "fdiv", "sqrt"), (F32,)),
    "eq": (*_NUMBERS, BOOL),
}


class Holder:
    """Holds values without being one. Python would compare the holder, or take it for true, without a word."""

    _how_to_read: ClassVar[str]

    def _refuse(self, *other: object) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} is no value; use its `{self._how_to_read}`")

    __eq__ = __ne__ = __bool__ = __iter__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse


def _reflected(method: Callable[[Value, Any], Value]) -> Callable[[Value, Any], Value]:
    return lambda self, other: method(as_value(other, self.dtype), self)


def _in_place(method: Callable[[Value, Any], Value]) -> Callable[[Value, Any], Value]:
    def rebind(self: Value, other: Any) -> Value:
        if current().predates_loop(self.op):
            why = "a `loop` is traced once, so `+=` and its kin would not reach its next turn"
            raise TypeError(f"{users_line()}: {why}; use a `Cell`")
        return method(self, other)

    return rebind


class Value:
    """Scalars broadcast over vectors, and i32 widens to i64. 16-bit floats, and integers that meet a float, become f32.

    An operator gives what Python's does, for results that fit the type, or raises. Floating-point operations are never
    fused or reordered, so the source alone decides the bits of a result.
    """

    __slots__ = ("_is_unsigned", "op")
    __array_ufunc__ = None  # Or a NumPy scalar on the left would take the vector apart.

    def __init__(self, op: Op, is_unsigned: bool = False) -> None:
        self.op, self._is_unsigned = op, is_unsigned

    @property
    def dtype(self) -> DType:
        return self.op.dtype

    @property
    def width(self) -> int:
        return self.op.width

    @property
    def unsigned(self) -> Value:
        """The same bits, for a `//`, `%` or `>>` that need not mind a sign: of a size, say, or of a bit pattern."""
        return Value(self.op, is_unsigned=True)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is traced; use `select`, `when`, `maximum`, `&` or `|`")

    def __index__(self) -> int:
        raise TypeError("a kernel's value is not known while it is traced; use `loop` for `range`, and no `math`")

    def __repr__(self) -> str:
        return f"<a kernel's value: {self.width} of {self.dtype.value}>"

    def __add__(self, other: Number) -> Value:
        return self if self._is_unmoved_by(other, 0) else elementwise("add", self, other)

    def __sub__(self, other: Number) -> Value:
        return self + -other if isinstance(other, int) else elementwise("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return elementwise("sub", other, self)

    def __mul__(self, other: Number) -> Value:
        return self if self._is_unmoved_by(other, 1) else elementwise("mul", self, other)

    def __truediv__(self, other: Number) -> Value:
        """Correctly rounded, in about ten instructions. `maths.reciprocal` takes one."""
        return elementwise("fdiv", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return elementwise("fdiv", other, self)

    def __pow__(self, power: int) -> Value:
        if not isinstance(power, int) or power < 1:
            raise TypeError(f"the power is {power!r}; it needs to be a positive int, or use `sqrt`, `rsqrt` or `exp`")
        return functools.reduce(operator.mul, [self] * power)

    def __floordiv__(self, other: Index) -> Value:
        if self._divides_unsigned(other):
            return self if _is_int(other, 1) else elementwise("div", self, other)
        x, y = _unify((self, other))
        if _is_natural(other):
            return x._mirrored(x < 0, lambda natural: natural // y.unsigned)
        is_negative = select(y < 0, x > 0, x < 0)  # Not the sign of -x, which wraps for the least integer.
        return select(y < 0, -x, x)._mirrored(is_negative, lambda natural: natural // abs(y).unsigned)

    def __mod__(self, other: Index) -> Value:
        if self._divides_unsigned(other):
            return constant(0, self.dtype, self.width) if _is_int(other, 1) else elementwise("rem", self, other)
        return self - self // other * other

    def __divmod__(self, other: Index) -> tuple[Value, Value]:
        return self // other, self % other

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return elementwise("neg", self)

    def __abs__(self) -> Value:
        return select(self < 0, -self, self) if self.dtype in _INTEGERS else elementwise("abs", self)

    def __and__(self, other: Index) -> Value:
        return self if other is True and self.dtype is BOOL else elementwise("and", self, other)

    def __or__(self, other: Index) -> Value:
        return self if other is False and self.dtype is BOOL else elementwise("or", self, other)

    def __xor__(self, other: Index) -> Value:
        return self if _is_int(other, 0) and self.dtype in _BITS else elementwise("xor", self, other)

    def __invert__(self) -> Value:
        return elementwise("xor", self, True if self.dtype is BOOL else -1)

    def __lshift__(self, other: Index) -> Value:
        return self._shifted("shl", other)

    def __rshift__(self, other: Index) -> Value:
        if _is_natural(self):
            return self._shifted("shr", other)
        _require("shr", self.dtype)
        return self._mirrored(self < 0, lambda natural: natural >> other)

    def __lt__(self, other: Number) -> Value:
        return elementwise("lt", self, other, result=BOOL)

    def __le__(self, other: Number) -> Value:
        return elementwise("le", self, other, result=BOOL)

    def __gt__(self, other: Number) -> Value:
        return elementwise("lt", other, self, result=BOOL)

    def __ge__(self, other: Number) -> Value:
        return elementwise("le", other, self, result=BOOL)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return elementwise("eq", self, other, result=BOOL)

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return ~(self == other)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__
    __rfloordiv__, __rmod__ = map(_reflected, (__floordiv__, __mod__))
    __rlshift__, __rrshift__ = map(_reflected, (__lshift__, __rshift__))
    __itruediv__, __ipow__ = map(_in_place, (__truediv__, __pow__))
    __iadd__, __isub__, __imul__, __ifloordiv__ = map(_in_place, (__add__, __sub__, __mul__, __floordiv__))
    __imod__, __ilshift__, __irshift__ = map(_in_place, (__mod__, __lshift__, __rshift__))
    __iand__, __ior__, __ixor__ = map(_in_place, (__and__, __or__, __xor__))

    def _is_unmoved_by(self, other: Number, identity: int) -> bool:
        return _is_int(other, identity) and self.dtype in _NUMBERS

    def _divides_unsigned(self, divisor: Index) -> bool:
        _require("div", self.dtype)
        if _is_int(divisor, 0):
            raise ZeroDivisionError("a kernel's value is divided by zero")
        return _is_natural(self) and _is_natural(divisor)

    def _mirrored(self, is_negative: Value, shrink: Callable[[Value], Value]) -> Value:
        """Rounding down commutes with `~`, which makes a negative number natural."""
        flips = select(is_negative, constant(-1, self.dtype), 0)
        return shrink((self ^ flips).unsigned) ^ flips

    def _shifted(self, code: str, count: Index) -> Value:
        """Hardware takes the count modulo the width."""
        bits, counts = 8 * self.dtype.size, known_elements(count.op) if isinstance(count, Value) else [count]
        if counts and min(counts) < 0:
            raise ValueError(f"the shift count is {min(counts)}; it needs to be at least 0")
        shifted = elementwise(code, self, count)
        return shifted if counts and max(counts) < bits else select(count < bits, shifted, 0)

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
        """Convert to the nearest float, or towards zero to an i32 or i64, which saturates and is 0 for NaN.

        With `quiet_nans`, any NaN is known to have no payload below bf16.
        """
        if dtype is self.dtype:
            return self
        if (pair := {self.dtype, _checked(dtype)}) in ({F32, F16}, {F32, BF16}, {I32, I64}, {I32, U8}):
            # AMD's fence on a loaded index aborts LLVM if a store may come first, as in a loop or a user's kernel.
            is_unsafe = current().guarded or current().is_in_loop(self.op)
            form = "unfenced" if dtype is I64 and is_unsafe else "quiet_nans" if quiet_nans else None
            return emit("convert", [self], dtype, self.width, form)
        if pair & {FP8, BF8}:
            raise TypeError(f"no conversion from {self.dtype.value} to {dtype.value}; use fp8.narrow or fp8.widen")
        if pair in ({F32, I32}, {F32, I64}):
            return emit("to_float" if dtype is F32 else "to_integer", [self], dtype, self.width)
        if self.dtype is BOOL:
            return select(self, 1, 0).to(dtype)
        if dtype is BOOL:
            return (self.to(I32) if self.dtype is U8 else self) != 0
        return self.to(F32 if pair & {F16, BF16} else I32).to(dtype)

    def bitcast(self, dtype: DType) -> Value:
        """The same bytes, lowest first, as however many elements of `dtype` they make."""
        width, rest = divmod(self.width * self.dtype.size, _checked(dtype).size)
        if rest or BOOL in (self.dtype, dtype):
            raise TypeError(f"{self.width} of {self.dtype.value} make no whole number of {dtype.value}")
        return self if dtype is self.dtype else emit("bitcast", [self], dtype, width)


def emit(code: str, args: Sequence[Value] = (), dtype: DType = BOOL, width: int = 1, attr: Any = None) -> Value:
    return Value(current().emit(code, tuple(arg.op for arg in args), dtype, width, attr))


def constant(number: float, dtype: DType, width: int = 1) -> Value:
    if isinstance(number, Holder):
        number._refuse()
    if _checked(dtype) in _HALVES and not _is_int(number, 0):
        return constant(number, F32, width).to(dtype)
    if not isinstance(number, numbers.Real if dtype is F32 else numbers.Integral):
        raise TypeError(f"{number!r} is no {dtype.value}")
    half = 1 << 8 * dtype.size - 1
    allowed = range(-half, half) if dtype in _INTEGERS else range({BOOL: 2, U8: 256}.get(dtype, 1))
    if dtype is not F32 and int(number) not in allowed:
        raise OverflowError(f"{number} is no constant of {dtype.value}")
    return emit("const", (), dtype, width, float(number) if dtype is F32 else int(number))


def as_value(number: Number, dtype: DType) -> Value:
    return number if isinstance(number, Value) else constant(number, dtype)


def type_of(number: Number) -> DType:
    """That of a value, or the one that a Python number has on its own."""
    if isinstance(number, Value):
        return number.dtype
    if isinstance(number, numbers.Integral):
        return BOOL if isinstance(number, bool) else I32 if -(1 << 31) <= int(number) < 1 << 31 else I64
    return F32


def widened(x: Number) -> Value:
    """In f32, if it is a 16-bit float."""
    x = as_value(x, type_of(x))
    return x.to(F32) if x.dtype in _HALVES else x


def as_scalar(role: str, number: Number, dtype: DType) -> Value:
    """A condition, a mask or a bound, which is one element of just that type."""
    value = as_value(number, dtype)
    if (value.dtype, value.width) != (dtype, 1):
        raise TypeError(f"{role} is {value.width} of {value.dtype.value}; it needs to be one {dtype.value}")
    return value


def scalar_argument(name: str, dtype: DType) -> Value:
    """A number given at the launch. It joins the kernel's arguments only if something reads it."""
    return emit("scalar", (), dtype, 1, name)


def count_argument(name: str) -> Value:
    """An i32 argument that is never negative."""
    count = scalar_argument(name, I32)
    current().ranges.counts.add(count.op)
    return count


def elementwise(code: str, *operands: Number, result: DType | None = None) -> Value:
    args = _unify(operands)
    if args[0].dtype in _HALVES or (args[0].dtype in _INTEGERS and _TAKES[code] == (F32,)):
        args = [arg.to(F32) for arg in args]
    _require(code, args[0].dtype)
    return emit(code, args, result or args[0].dtype, args[0].width)


def select(condition: Mask, if_true: Number, if_false: Number) -> Value:
    if not isinstance(condition, bool) and as_value(condition, BOOL).dtype is not BOOL:
        raise TypeError("the condition of `select` needs to be of bool")
    chosen = _unify((if_true, if_false), condition.width if isinstance(condition, Value) else 1)
    if not isinstance(condition, Value):
        return chosen[0 if condition else 1]
    return emit("select", [condition, *chosen], chosen[0].dtype, chosen[0].width)


def concat(parts: Iterable[Value]) -> Value:
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]
    if len({part.dtype for part in parts}) > 1:
        raise TypeError("the parts of a vector need one type")
    return emit("concat", parts, parts[0].dtype, sum(part.width for part in parts))


def _unify(operands: Sequence[Number], width: int = 1) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtypes = {value.dtype for value in values} or set(map(type_of, operands))
    if F32 not in dtypes and any(_needs_f32(x, dtypes) for x in operands if not isinstance(x, Value)):
        dtypes.add(F32)
    if len(dtypes) > 1 and not dtypes <= {*_NUMBERS, *_HALVES}:
        raise TypeError(f"operands mix {' and '.join(sorted(x.value for x in dtypes))}; {_conversion(dtypes)}")
    dtype = dtypes.pop() if len(dtypes) == 1 else I64 if dtypes == {I32, I64} else F32
    width = max([width, *(value.width for value in values)])
    return [x.to(dtype).broadcast(width) if isinstance(x, Value) else constant(x, dtype, width) for x in operands]


def _needs_f32(number: object, beside: set[DType]) -> bool:
    """A 16-bit float would round any number but 0."""
    if isinstance(number, int):
        return number != 0 and not beside.isdisjoint(_HALVES)
    return isinstance(number, numbers.Real) and not (
        isinstance(number, numbers.Integral) and beside.isdisjoint(_HALVES)
    )


def _require(code: str, dtype: DType) -> None:
    if dtype not in _TAKES[code]:
        needs = " or ".join(x.value for x in _TAKES[code])
        raise TypeError(f"{code} of {dtype.value}: it needs {needs}; {_conversion({dtype})}")


def _conversion(dtypes: set[DType]) -> str:
    return f"convert with `{'fp8.widen' if dtypes & {FP8, BF8} else 'to'}`"


def _checked(dtype: DType) -> DType:
    if not isinstance(dtype, DType):
        raise TypeError(f"the type is {dtype!r}; it needs to be one of the kernel language's, such as F32")
    return dtype


def _is_natural(number: Index) -> bool:
    return number._is_unsigned or current().ranges.is_natural(number.op) if isinstance(number, Value) else number >= 0


def _is_int(operand: Number, number: int) -> bool:
    return isinstance(operand, int) and operand == number
