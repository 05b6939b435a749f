"""The kernel that zeroes the gradients of the tokens that `cu_seqlens` leaves out of every row."""

from __future__ import annotations

import functools

from deltawave.compiler.control import group_id, loop, pdl_launch_dependents, pdl_wait
from deltawave.compiler.ir import Kernel
from deltawave.compiler.maths import minimum
from deltawave.compiler.targets import Target
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import select
from deltawave.kernels.backward.workgroup import thread, threads
from deltawave.kernels.layer.arguments import LayerArguments
from deltawave.kernels.layer.rows import locate_stretch
from deltawave.kernels.layer.signature import LayerSignature

TOKENS = 16
"""A workgroup's."""


@functools.cache
def gaps_kernel(signature: LayerSignature, target: Target) -> Kernel:
    """The gradients are dense."""
    request = signature.request
    keys, heads = request.key_heads * request.key_dim, request.value_heads
    sizes = {"d_q": keys, "d_k": keys, "d_a": heads * request.decays, "d_b": heads}
    sizes |= dict.fromkeys(("d_v", "d_z"), heads * request.value_dim)
    with Trace(target) as trace:
        args = LayerArguments(signature)
        pdl_launch_dependents()
        pdl_wait()
        _, row, first = locate_stretch(args, group_id(), TOKENS)
        is_gap = (first >= row.first_token) & ~row.live
        with loop(first, select(is_gap, minimum(first + TOKENS, row.stop_token), first)) as token:
            for name in (name for name in sizes if name in args):
                with loop(thread(), sizes[name], threads(target)) as i:
                    args[name][0, token].flattened[i].store(0.0)
    return trace.finish("gaps_backward", threads=threads(target))
