"""The decay that a state has yet to be given.

A decay near 1 rounds the same way at every token, and so does its product with the state. Summed as logarithms until
they amount to something, slow decays are rounded once for many tokens.
"""

from __future__ import annotations

from deltawave.compiler.control import loop
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import exp2, reciprocal
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Value, constant, select
from deltawave.kernels.layer.gate import SLOW
from deltawave.kernels.vectors import vector_width


class Arrears:
    def __init__(self, key_dim: int) -> None:
        self.factor = Tensor.shared("arrears", F32, key_dim)
        """The true state is the one that is held times this, column by column."""
        self._power = Tensor.shared("log2_arrears", F32, key_dim)
        with loop(0, key_dim, width := vector_width(key_dim)) as start:
            self.factor.starting_at(start).store(constant(1.0, F32, width))
            self._power.starting_at(start).store(constant(0.0, F32, width))

    def add(self, start: Index, power: Value) -> tuple[Value, Value]:
        """Decay some columns by 2^power. The results are the factors for the held state, and for its updates."""
        power += self._power.starting_at(start).load(power.width)
        waits, decay = abs(power) < SLOW, exp2(power)
        self._power.starting_at(start).store(select(waits, power, 0.0))
        self.factor.starting_at(start).store(factor := select(waits, decay, 1.0))
        return select(waits, 1.0, decay), reciprocal(factor)
