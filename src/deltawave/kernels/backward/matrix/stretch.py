"""The kernel that finds the gradients of q, k, v, a and b. A workgroup takes a stretch of one key head at a time."""

from __future__ import annotations

import functools

from deltawave.compiler import control
from deltawave.compiler.control import Cell, barrier, group_id, loop, thread_id, when
from deltawave.compiler.ir import BOOL, I32, Kernel
from deltawave.compiler.maths import minimum
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import Index, Value, as_value, concat, constant, count_argument, select
from deltawave.kernels.backward.matrix import gates, gdn, kda
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.kernels.backward.matrix.lane import Lane, Stretch, waves
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.rows import locate_stretch
from deltawave.kernels.layer.signature import LayerSignature

_TURNS = 31
"""With the turn that follows them, as many as a wave has lanes."""


@functools.cache
def stretch_kernel(signature: LayerSignature, target: Target) -> Kernel:
    request = signature.request
    with Trace(target) as trace:
        args = LayerArguments(signature)
        control.pdl_launch_dependents()
        control.pdl_wait()
        workgroups, left = count_argument("workgroups"), count_argument("stretch_heads") - group_id()
        follows, take_head = Cell(constant(False, BOOL)), (kda if request.kind == "kda" else gdn).take_head
        with loop(0, (left + workgroups - 1).unsigned // workgroups) as turn:
            place = _locate(args, as_value(turn, I32), workgroups)
            stretch = _stretch(args, place)
            with when(stretch.start < stretch.stop), loop(0, request.group) as counter:
                member = control.opaque(counter)  # Or each tensor's address would step along in registers.
                with control.fresh_threads(stretch.number + member):
                    lane = Lane(_stretch(args, place, member), control.wave_id())
                    take_head(lane, follows.get(), functools.partial(_following, args, place, member))
                follows.set(True)
            with when(stretch.start >= stretch.stop):
                gates.clear_terms(_stretch(args, place))
                follows.set(False)
    return trace.finish(
        f"{request.kind}_backward_stretch",
        threads=waves(request) * target.wave_size,
        max_registers=target.lane_registers,
    )


def _locate(args: LayerArguments, turn: Value, workgroups: Value) -> Tensor:
    """The search for a row is a chain of loads, so threads do that for many turns at once.

    The result starts with this turn's place.
    """
    places = Tensor.shared("places", I32, _TURNS + 1, 4)
    with when(turn % _TURNS == 0):
        barrier()
        with when(thread_id() <= _TURNS):
            item, count = group_id() + (turn + thread_id()) * workgroups, count_argument("stretch_heads")
            _, row, first = locate_stretch(args, minimum(item, count - 1).unsigned // args.request.key_heads, STRETCH)
            stop = select((item < count) & (first >= row.first_token) & row.live, row.stop_token, first)
            places[thread_id()].store(concat([item, row.number, first, stop]))
        barrier()
    return places.starting_at(turn % _TURNS)


def _stretch(args: LayerArguments, place: Tensor, member: Index = 0) -> Stretch:
    """Read anew for each use, since addresses that followed from an earlier one would wait in registers."""
    item, row, start, stop = place[0].load(4)
    number, key_head = divmod(item.unsigned, args.request.key_heads)
    return Stretch(Head(args, row, 0, key_head, member), start, stop, number)


def _following(args: LayerArguments, place: Tensor, member: Index) -> Stretch:
    """The workgroup's next head. After its last, that has no tokens."""
    is_last = as_value(member, I32) == args.request.group - 1
    return _stretch(args, place.starting_at(is_last.to(I32)), select(is_last, 0, as_value(member + 1, I32)))
