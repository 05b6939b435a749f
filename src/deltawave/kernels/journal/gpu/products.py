"""The pool's state times a block's vectors, on the vector unit or the matrix unit."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from deltawave.compiler.control import loop, when
from deltawave.compiler.ir import BF16, F32, I32
from deltawave.compiler.maths import dot
from deltawave.compiler.matrix import COLUMNS, SIDE, Place, multiply, split
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Value, as_value, concat
from deltawave.kernels.arguments import Head
from deltawave.kernels.gpu.lanes import Lanes, Run, load_runs
from deltawave.kernels.gpu.state import HeldRows
from deltawave.kernels.journal.spec import JournalSpec
from deltawave.kernels.rows import Row

Finish = Callable[[], None]


class Products(ABC):
    """`put` the vectors; then, after a barrier, `compute`; then, after another, read `result`, `[DV, vectors]`."""

    passes: int

    def __init__(self, spec: JournalSpec, head: Head, row: Row) -> None:
        self.spec, self.head, self.row, self.request = spec, head, row, head.args.request
        self.lanes = Lanes(spec.tiling, part=0)
        self.result = Tensor.shared("products", F32, self.request.value_dim, spec.vectors)
        self._first: Finish | None = None

    def start_loading(self) -> None:
        """The first pass's rows can be on their way while the vectors are made, at a cost in registers."""
        if self.spec.loads_early:
            self._first = self._load(0)

    def compute(self) -> None:
        if self._first is not None:
            self._first()
        with loop(int(self._first is not None), self.passes) as number:
            self._load(number)()

    @abstractmethod
    def put(self, channel: Run, vectors: Sequence[Value]) -> None: ...

    @abstractmethod
    def _load(self, number: Index) -> Finish:
        """Load a pass's rows, and return what multiplies them."""


class VectorProducts(Products):
    def __init__(self, spec: JournalSpec, head: Head, row: Row) -> None:
        super().__init__(spec, head, row)
        self.passes = spec.tiling.tile.parts * spec.tiling.rows // spec.tiling.held_rows
        self._vectors = Tensor.shared("vectors", F32, spec.vectors, self.request.key_dim)

    def put(self, channel: Run, vectors: Sequence[Value]) -> None:
        for i, x in enumerate(vectors):
            self._vectors[i, channel.start].store(x, mask=channel.mask)

    def _load(self, number: Index) -> Finish:
        lanes, tiling, count = self.lanes, self.spec.tiling, self.spec.vectors
        runs = lanes.rows_from(number * tiling.held_rows * tiling.teams)
        state = HeldRows(lanes, self.head, self.row, runs)

        def finish() -> None:
            rows, vectors = [state[i] for i in range(tiling.held_rows)], range(count)
            by_vector = [
                [dot(row, x) for row in rows] for x in (load_runs(self._vectors[i], lanes.columns) for i in vectors)
            ]
            totals, first, holds = lanes.scatter_along_row(
                concat(x for row in zip(*by_vector, strict=True) for x in row)
            )
            for i, piece in enumerate(totals.split(math.gcd(totals.width, count))):
                position = as_value(first + i * piece.width, I32)
                held, run = position // count, tiling.row_run
                row = runs[0].start + held // run * (run * tiling.teams) + held % run
                inside = runs[0].mask is True or row < self.request.value_dim
                self.result[row].starting_at(position % count).store(piece, mask=holds & inside)

        return finish


class MatrixProducts(Products):
    """A wave takes 16 rows at a time. Each vector is two rows of the other operand: its high bits, and its low ones.

    The order of the columns is ours to choose, so a lane takes eight adjacent ones, which serve two tiles.
    """

    def __init__(self, spec: JournalSpec, head: Head, row: Row) -> None:
        super().__init__(spec, head, row)
        self._height = SIDE * spec.tiling.tile.waves
        self.passes = -(-self.request.value_dim // self._height)
        # The padding spreads a load's rows over the banks.
        self._limbs = Tensor.shared("limbs", BF16, 2 * spec.vectors, self.request.key_dim + SIDE)

    def put(self, channel: Run, vectors: Sequence[Value]) -> None:
        for i, limb in enumerate(limb for x in vectors for limb in split(x, 2)):
            self._limbs[i, channel.start].store(limb, mask=channel.mask)

    def _load(self, number: Index) -> Finish:
        place, request, count = Place.here(), self.request, self.spec.vectors
        first = self.lanes.wave * SIDE + number * self._height
        inside = request.value_dim % self._height == 0 or first < request.value_dim
        rows = [place.row + i for i in range(place.rows)]
        starts = [place.column * 2 + done for done in range(0, request.key_dim, 2 * SIDE)]
        state = self.head.args["state"][self.row.read, self.head.number].starting_at(first)
        hint = self.spec.tiling.config.hint("state_load_hint")
        loaded = [
            [state[i].starting_at(start).load(2 * COLUMNS, mask=inside, hint=hint) for i in rows] for start in starts
        ]

        def finish() -> None:
            with when(inside):
                totals = [place.zeros(), place.zeros()]
                for start, of_state in zip(starts, loaded, strict=True):
                    limbs = [self._limbs[i % (2 * count)].starting_at(start).load(2 * COLUMNS) for i in rows]
                    for half in range(2):
                        x, y = (concat(row.split(COLUMNS)[half] for row in tile) for tile in (of_state, limbs))
                        totals[half] = multiply(x, y, totals[half])
                for i, limbs_of_row in zip(rows, (totals[0] + totals[1]).split(COLUMNS), strict=True):
                    destination = self.result[first + i].starting_at(place.column // 2)
                    destination.store(limbs_of_row[0::2] + limbs_of_row[1::2], mask=place.column < 2 * count)

        return finish


def products_for(spec: JournalSpec, head: Head, row: Row) -> Products:
    return (MatrixProducts if spec.uses_matrix_unit else VectorProducts)(spec, head, row)
