"""The gated RMS norm of a head's output: `o * inverse_rms * gain`."""

from __future__ import annotations

import math

from deltawave.compiler.ir import F32, Hint
from deltawave.compiler.lanes import distances, lane_sum
from deltawave.compiler.maths import LOG2_E, dot, exp2, fma, reciprocal, rsqrt, sigmoid, silu
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, concat, scalar_argument
from deltawave.kernels.layer.arguments import Head, LayerArguments

_RUN, _LEAST_LANES = 8, 8


def gain(head: Head, start: Index, width: int = 1, mask: Mask = True) -> Value:
    """weight * activation(z), which does not wait for the output."""
    activation = silu if head.args.signature.activation == "silu" else sigmoid
    weight = head.args["norm_weight"].starting_at(start).load(width, mask=mask).to(F32)
    return weight * activation(head["z"].starting_at(start).load(width, mask=mask).to(F32))


def inverse_rms(sum_of_squares: Value, count: int) -> Value:
    return rsqrt(fma(sum_of_squares, 1 / count, scalar_argument("eps", F32)))


class Team:
    """Adjacent lanes that take one token of a head, with 8 or 16 of its channels each, in runs."""

    def __init__(self, args: LayerArguments, lane: Value, channels: int = 0, run: int = _RUN) -> None:
        """By default, the channels are those of v."""
        self._args, self.run, channels = args, run, channels or args.request.value_dim
        self.size = max(_LEAST_LANES, 2 ** math.ceil(math.log2(channels / (2 * _RUN))))
        padded = channels + -channels % (self.size * _RUN)
        starts = {done: lane % self.size * run + done for done in range(0, padded, self.size * run)}
        self.runs = [(x, done + self.size * run <= channels or x < channels) for done, x in starts.items()]
        """Where each of this lane's starts, and whether it exists."""

    def load(self, vector: Tensor, mask: Mask = True, hint: Hint = "default") -> Value:
        return concat(vector.starting_at(x).load(self.run, mask=mask & exists, hint=hint) for x, exists in self.runs)

    def store(self, vector: Tensor, value: Value, mask: Mask) -> None:
        for (start, exists), run in zip(self.runs, value.split(self.run), strict=True):
            vector.starting_at(start).store(run, mask=mask & exists)

    def dot(self, x: Value, y: Value) -> Value:
        return lane_sum(dot(x, y), distances(self.size))

    def weights(self) -> Value:
        return self.load(self._args["norm_weight"]).to(F32)

    def normalised(self, output: Value, z: Value, weights: Value) -> Value:
        """The RMS joins the sigmoid's denominator, which saves a product for each channel."""
        output, z = output.to(F32), z.to(F32)
        mean = fma(self.dot(output, output), 1 / self._args.request.value_dim, scalar_argument("eps", F32))
        rms, weights = mean * rsqrt(mean), weights * z if self._args.signature.activation == "silu" else weights
        return output * weights * reciprocal(fma(exp2(z * -LOG2_E), rms, rms))
