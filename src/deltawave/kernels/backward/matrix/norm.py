"""The kernel that takes the output's gradient back through the norm. It replaces the forward scan's output."""

from __future__ import annotations

import functools
import operator

from deltawave.compiler.control import Cell, barrier, group_id, loop, pdl_launch_dependents, pdl_wait, thread_id, when
from deltawave.compiler.ir import F32, Kernel
from deltawave.compiler.matrix import split
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import constant, select
from deltawave.kernels.backward import slopes
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.kernels.backward.operands import PARTIALS
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.norm import Team
from deltawave.kernels.layer.rows import locate_stretch
from deltawave.kernels.layer.signature import LayerSignature

_THREADS = 128
_RAW = "raw", "raw_low"
"""The gradient of o is orthogonal to o. Where one write makes up most of o, sums with the residuals rely on that."""


@functools.cache
def norm_kernel(signature: LayerSignature, target: Target) -> Kernel:
    """A workgroup takes a stretch of one head."""
    size = signature.request.value_dim
    with Trace(target) as trace:
        args = LayerArguments(signature)
        pdl_launch_dependents()
        pdl_wait()
        number, head = divmod(group_id(), signature.request.value_heads)
        _, row, first = locate_stretch(args, number, STRETCH)
        stretch, team = Chunk(Head.at(args, row.number, head), first, row.stop_token), Team(args, thread_id())
        weights, teams, own = team.weights(), _THREADS // team.size, thread_id() // team.size
        d_weights = Cell(constant(0.0, F32, weights.width))
        with when((first >= row.first_token) & row.live), loop(0, STRETCH, teams) as done:
            present, view = stretch.has(own + done), functools.partial(stretch.unclamped, position=own + done)
            high, low, z, d_out = (team.load(view(name), present).to(F32) for name in (*_RAW, "z", "d_out"))
            d_o, d_z, d_weight = slopes.through_norm(args, high + low, z, weights, d_out, team.dot)
            d_weights.set(d_weights.get() + select(present, d_weight, 0.0))
            team.store(view("d_z"), d_z, present)
            for name, half in zip(_RAW, split(d_o, 2), strict=True):
                team.store(view(name), half, present)
        shares = Tensor.shared("shares", F32, teams, size)
        team.store(shares[own], d_weights.get(), True)
        barrier()
        with loop(thread_id(), size, _THREADS) as channel:
            total = functools.reduce(operator.add, (shares[i, channel].load() for i in range(teams)))
            args[PARTIALS["norm_weight"]][group_id(), channel].store(total)
    return trace.finish("norm_backward", threads=_THREADS)
