"""Decode on a GPU. It has no branch on a row's indices: an idle row's accesses are masked, so loads go out at once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from deltawave.compiler.control import Cell, group_id, loop, pdl_launch_dependents, pdl_wait
from deltawave.compiler.ir import Kernel
from deltawave.compiler.maths import dot, fma
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import Value, concat
from deltawave.kernels.decode.gpu.blocks import Blocks, StagedToken
from deltawave.kernels.decode.gpu.inputs import Inputs
from deltawave.kernels.decode.gpu.lanes import Lanes
from deltawave.kernels.decode.gpu.outputs import Outputs, outputs_for
from deltawave.kernels.decode.gpu.state import HeldRows, prefetch_state
from deltawave.kernels.decode.spec import Spec
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.recurrence import Step
from deltawave.kernels.layer.rows import Row, locate_row
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.layer.snapshots import RowSnapshots


@functools.cache
def decode_kernel(signature: LayerSignature, spec: Spec) -> Kernel:
    request, knobs = spec.request, spec.config.knobs
    with Trace(spec.target) as trace:
        args = LayerArguments(signature)
        lanes = Lanes(spec, part=group_id() % spec.tile.parts)
        position, number = group_id() // spec.groups_per_row, group_id() // spec.tile.parts % request.value_heads
        head = Head(args, position, 0, number // request.group, number % request.group)

        pdl_launch_dependents()
        if "prefetch" in knobs:
            # The previous kernel may still be writing the indices. A wrong guess only warms the wrong lines.
            guess = locate_row(args, position, hint="uncached")
            prefetch_state(lanes, head, guess)
            if knobs["prefetch"] == "all" and signature.tokens == "one":
                Inputs(lanes, head, guess).prefetch()
        pdl_wait()

        row = locate_row(args, position)
        (_one_token if signature.tokens == "one" else _many_tokens)(lanes, replace(head, row=row.number), row)
    return trace.finish(f"{request.kind}_decode", threads=spec.threads, cluster=spec.cluster, **spec.config.occupancy)


class _Token:
    """A lane's columns of one token's q, k and decay."""

    def __init__(self, lanes: Lanes, head: Head, inputs: Inputs | StagedToken) -> None:
        self.lanes = lanes
        self.q, self.k, self.decay = (inputs.read(name, lanes.columns) for name in ("q", "k", "decay"))
        products = (dot(self.q, self.q), dot(self.k, self.k), dot(self.k, self.q))
        q_q, k_k, k_q = map(lanes.sum_along_row, products)
        self.step = Step.of(head, q_q, k_k, k_q, inputs.read("b", []) if isinstance(inputs, StagedToken) else None)

    def advance(self, rows: Sequence[Value], v: Value) -> tuple[list[Value], Value]:
        """These rows of the state after the token, and their outputs."""
        decayed = [row * self.decay for row in rows]
        f_k, f_q = (self.lanes.sum_along_row(concat(dot(row, x) for row in decayed)) for x in (self.k, self.q))
        u = self.step.update(v, f_k)
        return [fma(u[i], self.k, row) for i, row in enumerate(decayed)], self.step.output(u, f_q)


def _one_token(lanes: Lanes, head: Head, row: Row) -> None:
    inputs = Inputs(lanes, head, row)
    if lanes.spec.request.conv:
        inputs.start_conv()
    token, outputs = _Token(lanes, head, inputs), outputs_for(lanes, head, row, inputs)
    with lanes.each_pass() as runs:
        state, v = HeldRows(lanes, head, row, runs), inputs.read("v", runs)
        outputs.begin(runs)
        results = []
        for batch in state.batches():
            rows, o = token.advance([state[i] for i in batch], v.take(batch))
            state.store(batch, rows)
            results.append(o)
        outputs.put(concat(results))
    outputs.finish()
    if lanes.spec.request.conv:
        inputs.shift_conv_state()


def _many_tokens(lanes: Lanes, head: Head, row: Row) -> None:
    """The state stays in registers, in f32, from a row's first token to its last. So does the conv state."""
    snapshots = RowSnapshots(head.args, row)
    row, every_row = snapshots.row, range(lanes.spec.held_rows)
    with lanes.each_pass() as runs:
        state = HeldRows(lanes, head, row, runs)
        blocks = Blocks(lanes, head, row) if lanes.spec.request.fused else None
        cells = [Cell(state[i]) for i in every_row]
        advance = functools.partial(_advance_cells, state.batches(), cells)
        with snapshots.each_segment() as (first, stop):
            if blocks:
                with blocks.each_token(first, stop) as staged:
                    staged.put(runs, advance(_Token(lanes, head, staged), staged.read("v", runs)))
            else:
                with loop(first, stop) as token:
                    inputs = Inputs(lanes, at := replace(head, token=token), row)
                    (outputs := Outputs(lanes, at, row, inputs)).begin(runs)
                    outputs.put(advance(_Token(lanes, at, inputs), inputs.read("v", runs)))
            for slot in snapshots.each_due():
                state.store(every_row, [cell.get() for cell in cells], snapshots.state(slot, head.number))
                if blocks:
                    blocks.store_conv_state(functools.partial(snapshots.conv_state, slot))
        state.store(every_row, [cell.get() for cell in cells])
        if blocks:
            blocks.store_conv_state(row.new_conv_state, row.stores)


def _advance_cells(batches: list[range], cells: list[Cell], token: _Token, v: Value) -> Value:
    results = []
    for batch in batches:
        rows, o = token.advance([cells[i].get() for i in batch], v.take(batch))
        for i, new in zip(batch, rows, strict=True):
            cells[i].set(new)
        results.append(o)
    return concat(results)
