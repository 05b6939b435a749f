"""The terms that the stretch kernel leaves of the gradients of the gate's weights."""

from __future__ import annotations

from deltawave.compiler.control import loop, thread_id
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Value
from deltawave.kernels.backward.matrix.lane import Stretch, threads, waves
from deltawave.kernels.backward.operands import PARTIALS
from deltawave.kernels.layer.arguments import LayerArguments
from deltawave.kernels.layer.request import Request


def terms_per_stretch(request: Request) -> int:
    """Each is one wave's sum."""
    return 1 if request.kind == "gdn" else waves(request)


def terms(args: LayerArguments, name: str, stretch: Value, number: Index = 0) -> Tensor:
    """One of a stretch's, for each element of a weight."""
    return args[PARTIALS[name]][stretch * terms_per_stretch(args.request) + number]


def clear_terms(stretch: Stretch) -> None:
    """Those of a key head's stretch without tokens."""
    args, request = stretch.head.args, stretch.head.args.request
    for name, size in (("A_log", request.group), ("dt_bias", request.group * request.decays)):
        if name in args:
            with loop(0, terms_per_stretch(request)) as number, loop(thread_id(), size, threads(request)) as i:
                terms(args, name, stretch.number, number)[stretch.head.key_head * size + i].store(0.0)
