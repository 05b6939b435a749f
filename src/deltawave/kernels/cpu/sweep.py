"""The two passes over a block of the state, for either layout: the products with k and q, then the update."""

from __future__ import annotations

import math
from dataclasses import dataclass

from deltawave.compiler.control import Cell, loop, when
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import fma, sums
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, constant
from deltawave.kernels.cpu.staging import Staged, quiet, vector_width

_BLOCK = 4
"""Rows or columns taken together: eight sums, their operands and the state fill AVX2's sixteen registers."""

_LINE_BYTES = 64
_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Sweep:
    """One token through `rows` rows of a state, `[rows, DK]`. It replaces their v in `staged.values` by outputs."""

    staged: Staged
    source: Tensor
    destination: Tensor
    rows: int
    stores: Mask

    def run(self) -> None:
        (self._by_column if self.staged.request.layout == "dv" else self._by_row)()

    def _by_row(self) -> None:
        """Vectors lie along DK. A few rows are read, reduced, and updated while they are still in the first cache."""
        staged, size = self.staged, self.staged.request.key_dim
        width = vector_width(size)
        line = math.gcd(size, _LINE_BYTES // self.source.dtype.size)
        ahead = max(_BLOCK, _PREFETCH_BYTES // (size * self.source.dtype.size))
        with loop(0, self.rows, _BLOCK) as first:
            totals = [Cell(constant(0.0, F32, width)) for _ in range(2 * _BLOCK)]
            with loop(0, size, line) as start:
                for column in (start + offset for offset in range(0, line, width)):
                    k, q = (x.starting_at(column).load(width) for x in (staged.decayed_k, staged.decayed_q))
                    for i in range(_BLOCK):
                        s = self.source[first + i].starting_at(column).load(width).to(F32)
                        for total, x in ((totals[i], k), (totals[_BLOCK + i], q)):
                            total.set(fma(s, x, total.get()))
                for i in range(_BLOCK):
                    self.source[first + (ahead + i), start].prefetch()
            u = self._solve(first, *sums([total.get() for total in totals]).split(_BLOCK))
            updates = [u[i].broadcast(width) for i in range(_BLOCK)]
            with when(self.stores), loop(0, size, line) as start:
                for column in (start + offset for offset in range(0, line, width)):
                    k, decay = staged.k.starting_at(column).load(width), staged.decay(column, width)
                    for i, update in enumerate(updates):
                        source, destination = (
                            x[first + i].starting_at(column) for x in (self.source, self.destination)
                        )
                        _update(source, destination, decay, update, k)

    def _by_column(self) -> None:
        """Vectors lie along DV, so nothing is reduced; but every column is read before the first is updated."""
        staged, size, width = self.staged, self.staged.request.key_dim, vector_width(self.rows)
        source, destination = self.source.transposed, self.destination.transposed
        f_k, f_q = (Tensor.shared(name, F32, self.rows) for name in ("f_k", "f_q"))
        with loop(0, self.rows, width) as row:
            for total in (f_k, f_q):
                total.starting_at(row).store(constant(0.0, F32, width))
        with loop(0, size, _BLOCK) as first:
            factors = [x.starting_at(first).load(_BLOCK) for x in (staged.decayed_k, staged.decayed_q)]
            with loop(0, self.rows, width) as row:
                columns = [source[first + i].starting_at(row).load(width).to(F32) for i in range(_BLOCK)]
                for total, factor in zip((f_k, f_q), factors, strict=True):
                    partial = total.starting_at(row).load(width)
                    for s, x in zip(columns, factor, strict=True):
                        partial = fma(s, x, partial)
                    total.starting_at(row).store(partial)
        updates = f_k
        with loop(0, self.rows, width) as row:
            updates.starting_at(row).store(self._solve(row, *(x.starting_at(row).load(width) for x in (f_k, f_q))))
        with when(self.stores), loop(0, size) as column:
            k, decay = staged.k[column].load(), staged.decay(column, 1)
            source[column + size].prefetch(self.rows)  # The next head, if it follows this one.
            with loop(0, self.rows, width) as row:
                u = updates.starting_at(row).load(width)
                _update(source[column].starting_at(row), destination[column].starting_at(row), decay, u, k)

    def _solve(self, first: Index, f_k: Value, f_q: Value) -> Value:
        values, step = self.staged.values.starting_at(first), self.staged.step
        u = step.update(values.load(f_k.width), f_k)
        values.store(step.output(u, f_q))
        return quiet(u)


def _update(source: Tensor, destination: Tensor, decay: Value, u: Value, k: Value) -> None:
    new = fma(u, k, source.load(u.width).to(F32) * decay)
    destination.store(new.to(destination.dtype, quiet_nans=source.dtype is destination.dtype))
