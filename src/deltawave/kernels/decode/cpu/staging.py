"""A token's vectors in f32, on the task's stack, where the sweep reads them again for every block of rows."""

from __future__ import annotations

import math
from dataclasses import replace

from deltawave.compiler.control import Cell, loop, when
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import fma, sums
from deltawave.compiler.tensor import Tensor, prefetching
from deltawave.compiler.values import Index, Value, as_value, constant, select
from deltawave.kernels.layer import gate, norm
from deltawave.kernels.layer.arguments import Head
from deltawave.kernels.layer.conv import Window, load_input
from deltawave.kernels.layer.recurrence import Step
from deltawave.kernels.layer.rows import Row
from deltawave.kernels.vectors import vector_width

_LINE_ELEMENTS = 32


def quiet(x: Value) -> Value:
    """Strip NaNs of their payload. Done to the factors, it spares the state's rounding a test of every element."""
    return select(x == x, x, math.nan)


class Staged:
    """Made once for a key head. `load_head` then serves each of its value heads in turn."""

    step: Step

    def __init__(self, head: Head, row: Row) -> None:
        self.request, self._row = head.args.request, row
        size, self._width = self.request.key_dim, vector_width(self.request.key_dim)
        names = ("q", "k", "decayed_q", "decayed_k")
        self._q, self.k, self.decayed_q, self.decayed_k = (Tensor.shared(n, F32, size) for n in names)
        # A 16-bit state's own rounding would swamp the low half.
        self._decay = [Tensor.shared(n, F32, size) for n in ("decay", "decay_low")[: 1 + (self.request.state is F32)]]
        self.values = Tensor.shared("values", F32, self.request.value_dim)
        totals = [Cell(constant(0.0, F32, self._width)) for _ in range(3)]
        with loop(0, size, self._width) as start:
            q, k = (self._take_input(head, name, start, self._width) for name in ("q", "k"))
            self._q.starting_at(start).store(q)
            self.k.starting_at(start).store(quiet(k))
            for total, x, y in zip(totals, (q, k, k), (q, k, q), strict=True):
                total.set(fma(x, y, total.get()))
        self._products = [sums([total.get()]) for total in totals]

    def load_head(self, head: Head, first: Index, count: int) -> None:
        """Take the head's gate, and `count` channels of its v into the front of `values`."""
        self.step = Step.of(head, *self._products)
        self._head_decay = self._gate(head, 0, 1) if self.request.kind == "gdn" else None
        with loop(0, self.request.key_dim, self._width) as start:
            if self._head_decay is None:
                for staged, half in zip(self._decay, self._gate(head, start, self._width), strict=True):
                    staged.starting_at(start).store(half)
            for plain, decayed in ((self._q, self.decayed_q), (self.k, self.decayed_k)):
                product = plain.starting_at(start).load(self._width) * self.decay(start, self._width)[0]
                decayed.starting_at(start).store(product)
        width = vector_width(count)
        with loop(0, count, width) as start:
            self.values.starting_at(start).store(self._take_input(head, "v", first + start, width))

    def prefetch(self, head: Head) -> None:
        """Announce a later head's inputs and conv state: runs of a few lines, too short for the processor to spot."""
        request = self.request
        width = math.gcd(request.key_dim, request.value_dim, _LINE_ELEMENTS)
        with prefetching():
            with loop(0, request.key_dim, width) as start:
                for name in ("q", "k"):
                    load_input(head, self._row, name, start, width)
                if request.kind == "kda":
                    gate.decay(head, start, width)
            with loop(0, request.value_dim, width) as start:
                load_input(head, self._row, "v", start, width)
                if request.norm:
                    norm.gain(head, start, width)

    def decay(self, start: Index, width: int) -> list[Value]:
        """Its high half, and for an f32 state its low one."""
        return self._head_decay or [half.starting_at(start).load(width) for half in self._decay]

    def _gate(self, head: Head, start: Index, width: int) -> list[Value]:
        high, low = gate.split_decay(gate.load_log2_decay(head, start, width))
        return [quiet(high), low][: len(self._decay)]

    def _take_input(self, head: Head, name: str, start: Index, width: int) -> Value:
        if not self.request.conv:
            return load_input(head, self._row, name, start, width)
        window = Window.of_head(head, self._row, name, start, width)
        value = window.convolve()
        window.shift()
        return value


def store_outputs(head: Head, values: Tensor, first: Index, count: int) -> None:
    """`count` of a head's outputs from `first`, normalised if the layer has a norm."""
    width = vector_width(count)
    if head.args.request.norm:
        squares = Cell(constant(0.0, F32, width))
        with loop(0, count, width) as start:
            o = values.starting_at(start).load(width)
            squares.set(fma(o, o, squares.get()))
        scale = norm.inverse_rms(sums([squares.get()]), count)
    with loop(0, count, width) as start:
        o = values.starting_at(start).load(width)
        if head.args.request.norm:
            o = o * scale * norm.gain(head, start, width)
        head["out"].starting_at(first + start).store(o)


def fill_outputs(head: Head, row: Row, heads: int) -> None:
    """Those of a row that is not live."""
    if isinstance(row.live, Value):
        with when(~row.live), loop(row.first_token, row.stop_token) as token, loop(0, heads) as member:
            out = replace(head, token=token, member=head.member + member)["out"]
            with loop(0, head.args.request.value_dim) as channel:
                out[channel].store(as_value(row.filler, F32))
