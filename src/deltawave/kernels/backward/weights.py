"""The kernel that sums the terms of each weight's gradient, always in the same order."""

from __future__ import annotations

import functools
import math

from deltawave.compiler.control import Cell, group_id, loop, pdl_wait, when
from deltawave.compiler.ir import F32, Kernel
from deltawave.compiler.lanes import distances, lane_sum
from deltawave.compiler.targets import Target
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import constant, count_argument
from deltawave.kernels.backward.operands import PARTIALS
from deltawave.kernels.backward.workgroup import thread, threads
from deltawave.kernels.layer.arguments import LayerArguments
from deltawave.kernels.layer.signature import LayerSignature

_IN_FLIGHT = 32
"""A lane's numbers."""


def weight_sizes(signature: LayerSignature) -> dict[str, int]:
    request = signature.request
    sizes = {
        "A_log": request.value_heads,
        "dt_bias": request.value_heads * request.decays,
        "norm_weight": request.value_dim,
        "conv_weight": request.channels * signature.conv_width,
        "conv_bias": request.channels,
    }
    return {name: size for name, size in sizes.items() if name in signature}


def weight_groups(signature: LayerSignature, target: Target) -> int:
    return max(
        (math.ceil(size / (_width(size) * _runs(target))) for size in weight_sizes(signature).values()), default=0
    )


def _width(size: int) -> int:
    """A wave sums a run of so many elements at a time. A small weight may have many terms, and needs many waves."""
    return math.gcd(size, 8) if size >= 1024 else 1


def _runs(target: Target) -> int:
    """Of each weight, for one workgroup."""
    return threads(target) // target.wave_size if target.is_gpu else 32


@functools.cache
def weights_kernel(signature: LayerSignature, target: Target) -> Kernel:
    """The runs are dealt out to the workgroups in turn, so that a small weight's many terms keep many busy."""
    with Trace(target) as trace:
        args = LayerArguments(signature)
        pdl_wait()
        lanes, runs, groups = target.wave_size, _runs(target), weight_groups(signature, target)
        for name, size in weight_sizes(signature).items():
            width, terms = _width(size), count_argument(f"terms_of_{name}")
            with (
                loop(thread() // lanes, runs, threads(target) // lanes) as run,
                when((start := (run * groups + group_id()) * width) < size),
            ):
                total = Cell(constant(0.0, F32, width))
                with loop(0, terms, lanes * (_IN_FLIGHT // width)) as first:
                    for term in (first + thread() % lanes + lanes * n for n in range(_IN_FLIGHT // width)):
                        total.set(
                            total.get() + args[PARTIALS[name]][term].starting_at(start).load(width, mask=term < terms)
                        )
                gradient = args[f"d_{name}"].flattened.starting_at(start)
                gradient.store(lane_sum(total.get(), distances(lanes)), mask=thread() % lanes == 0)
    return trace.finish("weights_backward", threads=threads(target))
