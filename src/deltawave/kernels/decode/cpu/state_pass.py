"""The two passes over a block of the state, for either layout: the products with k and q, then the update."""

from __future__ import annotations

from dataclasses import dataclass

from deltawave.compiler.control import Cell, loop, when
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import fma, sums
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, constant
from deltawave.kernels.decode.cpu.staging import Staged, quiet
from deltawave.kernels.vectors import vector_width

_BLOCK = 4
"""The rows or columns whose sums are finished together."""
_UNROLL = 8
_SHORT_ROW_BYTES = 256
_PREFETCH_BYTES = 8192


@dataclass(frozen=True)
class StatePass:
    """One token through `rows` rows of a state, `[rows, DK]`. It replaces their v in `staged.values` by outputs."""

    staged: Staged
    source: Tensor
    destination: Tensor
    rows: int
    stores: Mask

    def run(self) -> None:
        (self._by_column if self.staged.request.layout == "dv" else self._by_row)()

    def _by_row(self) -> None:
        """Vectors lie along DK. A few rows are read, reduced, and updated while they are still in the first cache.

        Both passes go in the order of the addresses: taking rows side by side halves the memory's bandwidth.
        """
        staged, size = self.staged, self.staged.request.key_dim
        width, row_bytes = vector_width(size), size * self.source.dtype.size
        stretch = max(n for n in range(width, _UNROLL * width + 1, width) if size % n == 0)
        # Rows share the cost of their reduction, but long ones wait for memory, which prefers them one at a time.
        block = _BLOCK if row_bytes <= _SHORT_ROW_BYTES else 1

        def products(row: Index) -> list[Value]:
            totals = [Cell(constant(0.0, F32, width)) for _ in range(2)]
            with loop(0, size, stretch) as start:
                self.source[row + _PREFETCH_BYTES // row_bytes].starting_at(start).prefetch(stretch)
                for column in (start + offset for offset in range(0, stretch, width)):
                    s = self.source[row].starting_at(column).load(width).to(F32)
                    for total, x in zip(totals, (staged.decayed_k, staged.decayed_q), strict=True):
                        total.set(fma(s, x.starting_at(column).load(width), total.get()))
            return [total.get() for total in totals]

        def update(row: Index, u: Value) -> None:
            with loop(0, size, stretch) as start:
                for column in (start + offset for offset in range(0, stretch, width)):
                    source, destination, k = (
                        x.starting_at(column) for x in (self.source[row], self.destination[row], staged.k)
                    )
                    _update(source, destination, staged.decay(column, width), u, k.load(width))

        with loop(0, self.rows, block) as first:
            with_k, with_q = zip(*(products(first + i) for i in range(block)), strict=True)
            u = self._solve(first, *sums([*with_k, *with_q]).split(block))
            with when(self.stores):
                for i in range(block):
                    update(first + i, u[i].broadcast(width))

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


def _update(source: Tensor, destination: Tensor, decay: list[Value], u: Value, k: Value) -> None:
    s, (high, *low) = source.load(u.width).to(F32), decay
    # The small terms meet first: a slow decay on its own would round the same way at every step.
    new = fma(s, high, fma(u, k, s * low[0])) if low else fma(u, k, s * high)
    destination.store(new.to(destination.dtype, quiet_nans=source.dtype is destination.dtype))
