"""How a GPU takes a layer, as far as its types and its gate decide."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from deltawave.compiler.ir import BF16, F32, DType
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.signature import LayerSignature

Precision: TypeAlias = Literal["single", "split"]
"""Whether the consumers' operands are one bf16 number each, or a high and a low one."""


class Route(NamedTuple):
    request: Request
    precisions: tuple[Precision, ...]
    """Of the chunked kernels, in order. With none, the recurrence goes token by token."""
    inputs: tuple[DType, ...]
    """The types in which q, k and v reach the recurrence."""
    output: DType
    has_lows: bool = False
    """Whether q and k each arrive with a second bf16 tensor, `q_low` and `k_low`, of what their rounding left out."""

    @staticmethod
    def of(signature: LayerSignature, *, chunked: bool = True) -> Route:
        request, inputs = signature.request, tuple(map(signature.type_of, "qkv"))
        precisions: tuple[Precision, ...] = ("split",) if signature.writes == "strong" else ("single", "split")
        if not chunked or F32 in inputs:
            precisions = ()
        if not request.conv:
            return Route(request, precisions, inputs, inputs[2])
        # Only v may be rounded on its way from the conv, and only if no write is strong.
        keys = BF16 if precisions and request.kind == "gdn" else F32
        values = BF16 if precisions and signature.writes == "mild" else F32
        return Route(request, precisions, (keys, keys, values), inputs[2], keys is BF16)
