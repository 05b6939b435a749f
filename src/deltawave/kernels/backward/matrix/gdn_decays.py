"""A stretch's decays under GDN, and their gradients. The first wave takes the tokens, and every wave adds its terms.

A log decay's gradient is the sum of all that flows through it: from the state or an earlier token, to this token, a
later one or the next state. No flow is added only to be taken away again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from deltawave.compiler.control import when
from deltawave.compiler.ir import BF16, F32
from deltawave.compiler.lanes import distances, running_sums, scatter_sums
from deltawave.compiler.maths import exp2, sums
from deltawave.compiler.matrix import SIDE, multiply_split, split
from deltawave.compiler.reductions import wave_sum
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Value, concat, select
from deltawave.kernels.backward import slopes
from deltawave.kernels.backward.matrix import gates
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.kernels.backward.matrix.keys import Keys
from deltawave.kernels.backward.matrix.lane import QUARTET, QUARTETS, TILES, Lane, waves
from deltawave.kernels.backward.matrix.memory import tensor
from deltawave.kernels.layer import gate

_LEAST_POWER = -160.0
"""Its decay is 0 already. With it, a stretch's running sums stay precise enough to be subtracted from each other."""
_READS, _WRITES, _PAIRS = range(3)


class Decays:
    """It starts loading a and b. Barriers have to part `share_betas`, `share_factors`, the terms and `finish`."""

    def __init__(self, lane: Lane, keys: Keys) -> None:
        self._lane, self._keys, count = lane, keys, STRETCH // current().target.wave_size
        self._first = lane.layout.lane * count
        self._tokens = [self._first + i for i in range(count)]
        self._flows, self._states = tensor(lane.args, "flows"), Tensor.shared("state_flows", F32, waves(lane.request))
        vectors = Tensor.shared("token_factors", F32, 7, STRETCH)
        self.betas, self._d_betas = vectors[0], vectors[1]
        self.powers = vectors[2]
        """log2 d(i, -1)."""
        self.reads, self.writes = keys.scales[0], vectors[3]
        """The scale of q, and beta times that of k."""
        self.factors = [vectors[i] for i in range(4, 7)]
        """Those times the decay from the stretch's start; and `writes` times that to its end."""
        heads = [lane.stretch[x] for x in self._tokens]
        self._a, self._b = (concat(head[name].load(mask=lane.wave == 0) for head in heads) for name in "ab")
        self._parameters = gate.load_parameters(lane.stretch.head)

    def share_betas(self) -> None:
        with when(self._lane.wave == 0):
            self._store([self.betas], [gate.beta(self._lane.stretch.head, self._b)])

    def share_factors(self) -> None:
        with when(self._lane.wave == 0):
            own = gate.log2_decay(self._lane.stretch.head, self._a, *self._parameters)
            own = select(self._present, select(own < _LEAST_POWER, _LEAST_POWER, own), 0.0)
            before, after = running_sums(own)
            writes, from_start = self._own(self._keys.scales[1]) * self._own(self.betas), exp2(before + own)
            found = before + own, writes, self._own(self.reads) * from_start, writes * from_start, writes * exp2(after)
            self._store((self.powers, self.writes, *self.factors), found)

    def store_d_betas(self, down: Value, right: Value, tile: Value) -> None:
        """They are the diagonal of dU R^T."""
        layout = self._lane.layout
        diagonal = sums(select(layout.tile(Value.__eq__), tile, 0.0).split(QUARTET))
        has_it = (down == right) & (layout.row // QUARTET == self._lane.quartet)
        self._d_betas.starting_at(down * SIDE + layout.row).store(diagonal, mask=has_it)

    def add_pairs(self, flows: Sequence[Value]) -> None:
        """Tiles of what flows from the token j to the token i. For each t, a product with ones sums those of j < t."""
        lane, layout, (down, columns) = self._lane, self._lane.layout, self._lane.pair_tiles
        lag, halves, rows = layout.tile(Value.__sub__), [split(flow, 2) for flow in flows], []
        for tile in range(TILES):
            total = layout.zeros()
            for right, flow in zip(columns, halves, strict=True):
                total = multiply_split([select(lag > (right - tile) * SIDE, 1.0, 0.0).to(BF16)], flow, total)
            rows += select(lag <= (down - tile) * SIDE, total, 0.0).split(QUARTET)
        own, first, _ = scatter_sums(sums(rows), distances(QUARTETS, layout.column_spacing))
        self._flows[_PAIRS, lane.wave].starting_at(first // layout.rows * SIDE + layout.row).store(own)

    def add_tokens(self, reads: Value, writes: Value, states: Value) -> None:
        """A lane's, for each of its tokens: from the state to it, and from it to the next state. Then between those."""
        lane = self._lane
        for number, flows in ((_READS, reads), (_WRITES, writes)):
            own, first, _ = scatter_sums(flows, lane.layout.row_distances.values())
            self._flows[number, lane.wave].starting_at(
                first // QUARTET * SIDE + first % QUARTET + lane.layout.column
            ).store(own)
        self._states[lane.wave].store(wave_sum(states), mask=lane.layout.lane == 0)

    def finish(self) -> None:
        lane, stretch, count = self._lane, self._lane.stretch, waves(self._lane.request)
        with when(lane.wave == 0):
            reads, writes, pairs = (
                functools.reduce(operator.add, (self._own(self._flows[x, i]) for i in range(count))) for x in range(3)
            )
            states = sums([self._states.load(count)]) * exp2(self.powers[STRETCH - 1].load())
            d_a = pairs + states + running_sums(writes)[0] + (reads + running_sums(reads)[1])
            if self._parameters:
                d_a = select(self._present, d_a, 0.0)
                d_a, d_rate = slopes.through_gate(stretch.head, d_a, self._a, *self._parameters)
                for name, x in (("dt_bias", d_a), ("A_log", d_rate)):
                    total = gates.terms(lane.args, name, stretch.number)[stretch.head.number]
                    total.store(wave_sum(x), mask=self._first == 0)
            d_b = self._own(self._d_betas) * slopes.beta(stretch.head, self._b)
            for name, gradients in (("d_a", d_a), ("d_b", d_b)):
                for token, x in zip(self._tokens, gradients, strict=True):
                    stretch.unclamped(name, token).store(x, mask=stretch.has(token))

    @property
    def _present(self) -> Value:
        return concat(self._lane.stretch.has(x) for x in self._tokens)

    def _store(self, vectors: Sequence[Tensor], values: Sequence[Value]) -> None:
        for vector, x in zip(vectors, values, strict=True):
            vector.starting_at(self._first).store(x)

    def _own(self, vector: Tensor) -> Value:
        return vector.starting_at(self._first).load(len(self._tokens))
