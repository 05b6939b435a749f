"""Elementary functions in f32, within a few units in the last place on every target. NaN stays NaN."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from deltawave.compiler.ir import F32, I32
from deltawave.compiler.trace import current
from deltawave.compiler.values import Number, Value, as_value, concat, constant, elementwise, select

LOG2_E = math.log2(math.e)

# Minimax fits, lowest power first: 2^x on [-1/2, 1/2] and log2(1 + x) / x on [0, 1], to 2e-9 and 2e-7 relative.
_EXP2 = (1.0, 0.693147203, 0.240226479, 0.0555033247, 0.00961843736, 0.00133988744, 0.000153533618)
_LOG2P = (1.44269504, -0.721321268, 0.480187538, -0.353992153, 0.257480792, -0.157286817, 0.0649020076, -0.012665356)


def fma(x: Number, y: Number, z: Number) -> Value:
    return elementwise("fma", x, y, z)


def reciprocal(x: Value) -> Value:
    return elementwise("rcp", x)


def sqrt(x: Value) -> Value:
    """Correctly rounded."""
    return elementwise("sqrt", x)


def rsqrt(x: Value) -> Value:
    return elementwise("rsqrt", x)


def clamp(x: Value, low: Number, high: Number) -> Value:
    return select(x < low, low, select(x > high, high, x))


def minimum(x: Value, y: Number) -> Value:
    return select(x < y, x, y)


def maximum(x: Value, y: Number) -> Value:
    return select(x > y, x, y)


def exp2(x: Value) -> Value:
    """Results too small to be normal numbers are zero."""
    if current().target.is_gpu:
        return elementwise("exp2", x)
    x = clamp(x, -127.0, 128.0)
    # Adding 1.5 * 2^23 rounds x to a whole number in the low bits, here with the exponent's bias on top.
    rounder = 1.5 * 2**23 + 127
    rounded = x + rounder
    return _polynomial(x - (rounded - rounder), _EXP2) * (rounded.bitcast(I32) << 23).bitcast(F32)


def exp(x: Value) -> Value:
    return exp2(x * LOG2_E)


def log(x: Number) -> Value:
    """In arithmetic, since a GPU's instruction has no relative accuracy near 1."""
    x = as_value(x, F32).to(F32)
    is_subnormal = x < 2.0**-126
    bits = select(is_subnormal, x * 2.0**24, x).bitcast(I32)
    exponent = (bits - 0x3F3504F3) >> 23  # It leaves a mantissa from sqrt(1/2) to sqrt(2).
    mantissa = (bits - (exponent << 23)).bitcast(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    of_mantissa = ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])  # 2 atanh(ratio)
    finite = fma(exponent - select(is_subnormal, 24, 0), math.log(2), of_mantissa)
    return select(x > 0.0, select(x < math.inf, finite, x), select(x == 0.0, -math.inf, math.nan))


def sigmoid(x: Value) -> Value:
    return reciprocal(1.0 + exp2(x * -LOG2_E))


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def softplus2(x: Value) -> Value:
    """log2(1 + 2^x). A GPU's logarithm has an absolute error that would swamp the slow decays near x = -20."""
    tail = exp2(-abs(x))
    return fma(tail, _polynomial(tail, _LOG2P), select(x > 0.0, x, 0.0))


def add_dot(total: Value, xs: Iterable[Value], ys: Iterable[Value]) -> Value:
    """In one chain."""
    for x, y in zip(xs, ys, strict=True):
        total = fma(x, y, total)
    return total


def dot(x: Value, y: Value) -> Value:
    """The inner product of two vectors within a lane, as two chains so that the latencies overlap."""
    if x.width == 1:
        return x * y
    chains = 2 - x.width % 2
    total = x[:chains] * y[:chains]
    for start in range(chains, x.width, chains):
        total = fma(x[start : start + chains], y[start : start + chains], total)
    return sums([total])


def sums(vectors: Sequence[Value]) -> Value:
    """The sum of each vector, as one vector. Halving them side by side keeps every addition at full width."""
    count, size = len(vectors), vectors[0].width
    joined = concat(vectors)
    while size > 1:
        half = size // 2
        low = [vector * size + position for vector in range(count) for position in range(half)]
        joined, size = joined.take(low) + joined.take(position + half for position in low), half
    return joined


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], F32)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total
