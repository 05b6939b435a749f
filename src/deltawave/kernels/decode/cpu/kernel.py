"""Decode on the CPU."""

from __future__ import annotations

import functools
from dataclasses import replace

from deltawave.compiler.control import group_id, loop, when
from deltawave.compiler.ir import F32, Kernel
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace
from deltawave.kernels.decode.cpu.staging import Staged, fill_outputs, store_outputs
from deltawave.kernels.decode.cpu.state_pass import StatePass
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.rows import Row, locate_row
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.vectors import vector_width

_SLAB_ELEMENTS = 1 << 14


def tasks_per_row(request: Request) -> int:
    """With a conv, a task takes a whole key head, so that nobody else reads the conv state that it shifts."""
    return request.key_heads if request.conv else request.value_heads


@functools.cache
def decode_kernel(signature: LayerSignature, target: Target) -> Kernel:
    request = signature.request
    tasks = tasks_per_row(request)
    heads_per_task = request.value_heads // tasks
    with Trace(target) as trace:
        args = LayerArguments(signature)
        row, number = locate_row(args, group_id() // tasks), group_id() % tasks * heads_per_task
        head = Head(args, row.number, 0, number // request.group, number % request.group)
        fill_outputs(head, row, heads_per_task)
        with when(row.live):
            if signature.tokens == "one":
                _one_token(head, replace(row, live=True), heads_per_task)
            else:
                _many_tokens(head, row)
    return trace.finish(f"{request.kind}_decode")


def _one_token(first_head: Head, row: Row, heads: int) -> None:
    args, size = first_head.args, first_head.args.request.value_dim
    staged = Staged(first_head, row)
    with loop(0, heads) as member:
        head = replace(first_head, member=first_head.member + member)
        source, destination = row.state(head.number), row.new_state(head.number)
        staged.load_head(head, 0, size)
        if args.request.conv and head["q"].has_strides(1):
            following, group = head.number + 1, args.request.group
            staged.prefetch(replace(head, key_head=following // group, member=following % group))
        StatePass(staged, source, destination, size, row.stores).run()
        store_outputs(head, staged.values, 0, size)


def _many_tokens(head: Head, row: Row) -> None:
    """A slab of rows stays on the stack, in f32, from the first token to the last."""
    request = head.args.request
    size = request.value_dim
    rows = max(n for n in range(8, size + 1, 8) if size % n == 0 and n * request.key_dim <= _SLAB_ELEMENTS)
    if request.layout == "dv":
        slab = Tensor.shared("slab", F32, request.key_dim, rows).transposed
    else:
        slab = Tensor.shared("slab", F32, rows, request.key_dim)
    with loop(0, size, rows) as first:
        _copy(request, row.state(head.number).starting_at(first), slab, rows)
        with loop(row.first_token, row.stop_token) as token:
            current = replace(head, token=token)
            staged = Staged(current, row)
            staged.load_head(current, first, rows)
            StatePass(staged, slab, slab, rows, stores=True).run()
            store_outputs(current, staged.values, first, rows)
        with when(row.stores):
            # Rounded as a single token's sweep rounds it, so that both give the same bits.
            destination = row.new_state(head.number).starting_at(first)
            _copy(request, slab, destination, rows, quiet_nans=destination.dtype is request.state)


def _copy(request: Request, source: Tensor, destination: Tensor, rows: int, *, quiet_nans: bool = False) -> None:
    lines, length = rows, request.key_dim
    if request.layout == "dv":
        source, destination, lines, length = source.transposed, destination.transposed, length, lines
    width = vector_width(length)
    with loop(0, lines) as line, loop(0, length, width) as start:
        value = source[line].starting_at(start).load(width).to(destination.dtype, quiet_nans=quiet_nans)
        destination[line].starting_at(start).store(value)
