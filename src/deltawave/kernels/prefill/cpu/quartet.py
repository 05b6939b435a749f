"""Four tokens, staged so that the state meets them all at once: 13 multiplications an element instead of 16."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from deltawave.compiler.control import Cell, loop
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import exp2, fma, sums
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Value, constant, select
from deltawave.kernels.layer import gate
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.conv import Filter, History
from deltawave.kernels.layer.recurrence import Step
from deltawave.kernels.layer.rows import Row
from deltawave.kernels.prefill.cpu.arrears import Arrears
from deltawave.kernels.vectors import vector_width

TOKENS = 4
_EARLIER = [(i, j) for i in range(TOKENS) for j in range(i)]


class Quartet:
    """`q` and `k` are decayed from the first token, and `k_to_end` to the last. All allow for the state's arrears."""

    def __init__(self, chunk: Chunk, row: Row, arrears: Arrears) -> None:
        self._chunk, self._row, self._arrears, request = chunk, row, arrears, chunk.head.args.request
        positions = [constant(i, I32) for i in range(TOKENS)]
        self._heads, self._present = [chunk[i] for i in positions], [chunk.has(i) for i in positions]
        self.q, self.k, self.k_to_end = (Tensor.shared(n, F32, TOKENS, request.key_dim) for n in ("q", "k", "k_to_end"))
        self.decay = Tensor.shared("decay", F32, request.key_dim)
        self.values = Tensor.shared("values", F32, TOKENS, request.value_dim)
        self._announce_next()
        self._stage_keys()
        with loop(0, request.value_dim, width := vector_width(request.value_dim)) as start:
            for i, v in enumerate(self._inputs("v", start, width)):
                self.values[i].starting_at(start).store(v)

    def solve(self, first: Index, with_k: list[Value], with_q: list[Value]) -> list[Value]:
        """From the state's products to its updates, for the rows from `first`. Their v gives way to their outputs."""
        updates: list[Value] = []
        for i, (step, f_k, f_q) in enumerate(zip(self._steps, with_k, with_q, strict=True)):
            for j, u in enumerate(updates):
                f_k, f_q = fma(u, self._products["k", i, j], f_k), fma(u, self._products["q", i, j], f_q)
            values = self.values[i].starting_at(first)
            updates.append(select(self._present[i], step.update(values.load(f_k.width), f_k), 0.0))
            values.store(step.output(updates[i], f_q))
        return updates

    def _stage_keys(self) -> None:
        request = self._chunk.head.args.request
        width = vector_width(request.key_dim)
        names = [(x, i, j) for x in "kq" for i, j in _EARLIER] + [
            (x, i, i) for i in range(TOKENS) for x in ("qq", "k", "q")
        ]
        totals = {name: Cell(constant(0.0, F32, width)) for name in names}
        head_decays = self._decays(0, 1) if request.kind == "gdn" else None

        def add(name: tuple[str, int, int], x: Value, y: Value) -> None:
            totals[name].set(fma(x, y, totals[name].get()))

        with loop(0, request.key_dim, width) as start:
            qs, ks = (self._inputs(name, start, width) for name in "qk")
            decays, power = head_decays or self._decays(start, width)
            so_far, earlier = self._arrears.factor.starting_at(start).load(width), list[Value]()
            for i, (q, k, decay) in enumerate(zip(qs, ks, decays, strict=True)):
                so_far, earlier = so_far * decay, [*(x * decay for x in earlier), k]
                for (name, x), (j, y) in itertools.product((("k", k), ("q", q)), enumerate(earlier)):
                    add((name, i, j), x, y)
                add(("qq", i, i), q, q)
                self.q[i].starting_at(start).store(q * so_far)
                self.k[i].starting_at(start).store(k * so_far)
            of_state, of_updates = self._arrears.add(start, power.broadcast(width))
            for i, k in enumerate(earlier):
                self.k_to_end[i].starting_at(start).store(k * of_updates)
            self.decay.starting_at(start).store(of_state)

        vectors = [total.get() for total in totals.values()]
        summed = (x for first in range(0, len(vectors), 8) for x in sums(vectors[first : first + 8]))
        self._products = dict(zip(names, summed, strict=True))
        self._steps = [
            Step.of(head, *(self._products[x, i, i] for x in ("qq", "k", "q"))) for i, head in enumerate(self._heads)
        ]

    def _decays(self, start: Index, width: int) -> tuple[list[Value], Value]:
        """Each token's, and the log2 of their product."""
        powers = [gate.load_log2_decay(head, start, width) for head in self._heads]
        powers = [select(present, power, 0.0) for present, power in zip(self._present, powers, strict=True)]
        return list(map(exp2, powers)), functools.reduce(Value.__add__, powers)

    def _inputs(self, name: str, start: Index, width: int) -> list[Value]:
        chunk, args = self._chunk, self._chunk.head.args
        inputs = [head[name].starting_at(start).load(width).to(F32) for head in self._heads]
        if not args.request.conv:
            return inputs
        size = args.signature.conv_width
        history = History(chunk.head, self._row, name, start, width, chunk.start - self._row.first_token < size - 1)
        convolve, inputs = Filter(args, history.channel, width, True), history.before(chunk.start) + inputs
        return [convolve(inputs[i : i + size]) for i in range(TOKENS)]

    def _announce_next(self) -> None:
        """A head's tokens lie pages apart, where the processor does not look ahead."""
        request = self._chunk.head.args.request
        sizes = {"q": request.key_dim, "k": request.key_dim, "v": request.value_dim, "out": request.value_dim, "b": 1}
        sizes |= {"a": request.decays} | ({"z": request.value_dim} if request.norm else {})
        with loop(TOKENS, 2 * TOKENS) as i:
            for name, size in sizes.items():
                part = replace(self._chunk.head, token=self._chunk.start + i)[name]
                part.prefetch(size if part.has_strides(1) else 1)
