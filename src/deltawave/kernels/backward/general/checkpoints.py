"""What the sweep out along a row leaves for the sweep back: the state before each segment, and maybe the residuals.

A workgroup can reuse its own from head to head. Where the workgroups are far fewer than the heads, that saves enough
memory to keep the residuals too, and so to solve each chunk only once.
"""

from __future__ import annotations

from dataclasses import replace

from deltawave.compiler.control import group_id
from deltawave.compiler.ir import F32
from deltawave.compiler.values import Index, Value
from deltawave.kernels.backward.general.scratch import CHUNK, SEGMENT, Factors
from deltawave.kernels.formula import TOKENS, Formula
from deltawave.kernels.layer.arguments import LayerArguments
from deltawave.kernels.layer.rows import Row, first_stretch
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Scratch


def workspace(signature: LayerSignature, most_workgroups: int) -> dict[str, Scratch]:
    request = signature.request
    heads, keys, values = request.value_heads, request.key_dim, request.value_dim
    if most_workgroups * (keys + SEGMENT) > heads * keys:  # The floats of either, for a value channel and a segment.
        return {"checkpoints": Scratch(F32, signature.stretches(SEGMENT), (heads, keys, values))}
    segments = TOKENS // SEGMENT + 1
    shapes = {"checkpoints": (keys, values), "residuals": (SEGMENT, values)}
    return {name: Scratch(F32, Formula.of("workgroups") * segments, shape, segments) for name, shape in shapes.items()}


class Checkpoints:
    """Of one head of a row."""

    def __init__(self, args: LayerArguments, position: Value, row: Row, head: Index) -> None:
        heads, self.has_residuals = args.request.value_heads, "residuals" in args
        if self.has_residuals:
            self.states, self._residuals = args["checkpoints"][group_id()], args["residuals"][group_id()]
        else:
            states = args["checkpoints"][first_stretch(args, position, row, SEGMENT) * heads + head :]
            self.states = replace(states, strides=(states.strides[0] * heads, *states.strides[1:]))

    def with_residuals(self, x: Factors, segment: Index, chunk: Index) -> Factors:
        return replace(x, residuals=self._residuals[segment, chunk * CHUNK :]) if self.has_residuals else x
