"""The derivatives of the layer's elementwise functions."""

from __future__ import annotations

import math
from collections.abc import Callable

from deltawave.compiler.ir import F32
from deltawave.compiler.maths import LOG2_E, exp2, fma, reciprocal, softplus2
from deltawave.compiler.values import Value, constant, scalar_argument, select
from deltawave.kernels.layer import gate, norm
from deltawave.kernels.layer.arguments import Head, LayerArguments


def activation(name: str, x: Value) -> tuple[Value, Value]:
    """Its value and its slope."""
    tail = exp2(abs(x) * -LOG2_E)  # 1 - sigmoid(x) would cancel.
    upper = reciprocal(1.0 + tail)
    value, slope = select(x < 0.0, tail * upper, upper), tail * upper * upper
    return (x * value, fma(x, slope, value)) if name == "silu" else (value, slope)


def beta(head: Head, b: Value) -> Value:
    if not head.args.signature.raw_beta:
        return constant(1.0, F32)
    return scalar_argument("beta_scale", F32) * activation("sigmoid", b.to(F32))[1]


def through_norm(
    args: LayerArguments, o: Value, z: Value, weight: Value, d_out: Value, dot: Callable[[Value, Value], Value]
) -> tuple[Value, Value, Value]:
    """The gradients of o, z and the weight, for one token. `dot` sums over all its channels."""
    size = args.request.value_dim
    inverse = norm.inverse_rms(dot(o, o), size)
    normed, (active, slope) = o * inverse, activation(args.signature.activation, z)
    d_normed = d_out * weight * active
    d_o = inverse * (d_normed - normed * (dot(d_normed, normed) * (1 / size)))
    return d_o, d_out * normed * weight * slope, d_out * normed * active


def through_gate(head: Head, d_log_decay: Value, *inputs: Value) -> tuple[Value, Value]:
    """The gradients of `a` and of `A_log`. Where nothing is kept they are zero, though the slopes may be infinite."""
    slopes = _log_decay(head, *(x.to(F32) for x in inputs))
    d_a, d_rate = (select(d_log_decay == 0.0, 0.0, d_log_decay * slope) for slope in slopes)
    return d_a, d_rate


def _log_decay(head: Head, a: Value, log_rate: Value, bias: Value) -> tuple[Value, Value]:
    """By `a` and by `A_log`. The rate is applied in the exponent, since it may overflow where they do not."""
    x, power = a + bias, log_rate * LOG2_E
    if head.args.signature.gate == "softplus":
        return -exp2(power - softplus2(x * -LOG2_E)), gate.log2_decay(head, a, log_rate, bias) * math.log(2)
    root = gate.rate_root(log_rate)
    y = abs(root * LOG2_E * (root * x))
    by_a = scalar_argument("lower_bound", F32) * exp2(power - fma(2.0, softplus2(-y), y))
    return by_a, select(by_a == 0.0, 0.0, by_a * x)
