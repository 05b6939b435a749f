"""The simulator's lanes. Each value is an array with a row for every thread, and a mask says which are running."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from deltawave.compiler.ir import BF16, Access, Buffer, Kernel, Op, walk
from deltawave.compiler.isa.table import require_operations
from deltawave.compiler.minifloat import dialect
from deltawave.compiler.simulator import fp8, matrix
from deltawave.compiler.simulator.faults import (
    Arrivals,
    KernelFault,
    Touch,
    check_dependent_launch,
    check_global_races,
    check_shared_races,
)
from deltawave.compiler.simulator.mbarriers import Clocks
from deltawave.compiler.simulator.memory import NUMPY_TYPES, Array, Memory

Running: TypeAlias = Generator[Literal["handover", "mbarrier"], None, bool]
"""Operations under way. They pause where they wait for another role, and end by saying whether any lane ran."""

Pending: TypeAlias = Callable[[], Array]

_THREADS_AT_ONCE = 1 << 15


def _flush(x: Array) -> Array:
    """A GPU's approximations take and give no subnormal numbers."""
    return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x)


def _widen(bfloats: Array) -> Array:
    return (bfloats.astype(np.uint32) << 16).view(np.float32)


def _unsigned(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda x, y: function(x.view(f"u{x.itemsize}"), y.view(f"u{y.itemsize}")).view(x.dtype)


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fdiv": np.divide,
    "sqrt": np.sqrt,
    "to_float": lambda x: x.astype(np.float32),
    "div": _unsigned(np.floor_divide),
    "rem": _unsigned(np.remainder),
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": _unsigned(np.right_shift),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "select": np.where,
    "wave_id": np.asarray,
    "pin": np.asarray,
    "fma": lambda x, y, z: (x.astype(np.float64) * y + z).astype(np.float32),
    "exp2": lambda x: _flush(np.exp2(x)),
    "rcp": lambda x: _flush(1 / _flush(x)),
    "rsqrt": lambda x: 1 / np.sqrt(_flush(x)),
}


def simulate(kernel: Kernel, grid: int, regions: Sequence[tuple[int, int]], scalars: Mapping[str, float]) -> None:
    """Run `grid` workgroups on host memory; `regions` holds the address and the size in bytes of each buffer."""
    require_operations(kernel)
    check_dependent_launch(kernel)
    if grid % kernel.cluster:
        raise KernelFault(f"a grid of {grid} workgroups is not made of clusters of {kernel.cluster}")
    memories = {b: Memory.of_argument(b, *region) for b, region in zip(kernel.buffers, regions, strict=True)}
    stored = {op.attr.buffer for op in walk(kernel.body) if op.code == "store"}
    written = [memory for buffer, memory in memories.items() if buffer in stored]
    watched = {buffer for buffer, memory in memories.items() if any(map(memory.overlaps, written))} | {*kernel.shared}
    batch = max(1, _THREADS_AT_ONCE // (kernel.threads * kernel.cluster)) * kernel.cluster
    arrivals = Arrivals(grid)
    for first in range(0, grid, batch):
        groups = range(first, min(grid, first + batch))
        shared = {buffer: Memory.of_workgroups(buffer, len(groups)) for buffer in kernel.shared}
        with np.errstate(all="ignore"):
            (machine := _Workgroups(kernel, groups, memories | shared, watched, scalars, arrivals)).run()
        for memory in shared.values():
            check_shared_races(memory.touches, kernel, machine.clocks)
    for memory in written:
        touches = [touch for other in memories.values() if other.overlaps(memory) for touch in other.touches]
        check_global_races(touches, kernel, arrivals)


class _Workgroups:
    """Some workgroups in lockstep. The operation `x` is run by the method `_x`."""

    def __init__(
        self,
        kernel: Kernel,
        groups: range,
        memories: Mapping[Buffer, Memory],
        watched: set[Buffer],
        scalars: Mapping[str, float],
        arrivals: Arrivals,
    ) -> None:
        self.arrivals = arrivals
        self.kernel, self.memories, self.watched, self.scalars = kernel, memories, watched, scalars
        self.threads = np.arange(groups.start * kernel.threads, groups.stop * kernel.threads)
        self.running: Array = np.ones(len(self.threads), bool)
        self.barriers = self.cluster_barriers = self.wave_barriers = np.zeros_like(self.threads)
        self.values: dict[Op, Any] = {}
        self.copies: list[tuple[Op, Array, Array, Array]] = []
        self.roles: list[tuple[Running, Array]] = []
        self.clocks = Clocks(len(groups), kernel.threads // kernel.target.wave_size)
        self.executed = 0

    def run(self) -> None:
        for _ in self._run(self.kernel.body):
            raise KernelFault("a handover or a wait lies outside any role")
        at_handover: list[tuple[Running, Array]] = []
        while self.roles:
            roles, self.roles, executed = self.roles, [], self.executed
            for role, self.running in roles:
                if pause := next(role, None):
                    (at_handover if pause == "handover" else self.roles).append((role, self.running))
            if self.roles and self.executed == executed and len(self.roles) == len(roles):
                raise KernelFault("deadlock: every role waits, and no wave is left to arrive at an mbarrier")
            if at_handover and not self.roles:
                self.roles, at_handover = at_handover, []
                self.running = np.any([running for _, running in self.roles], axis=0)
                self._barrier()

    def _run(self, ops: Sequence[Op]) -> Running:
        for op in ops:
            args = [self.values[arg] for arg in op.args]
            if op.code in _ELEMENTWISE:
                self.values[op] = _ELEMENTWISE[op.code](*args)
            elif op.code in ("when", "loop", "mbarrier_wait"):
                yield from getattr(self, f"_{op.code}")(op, *args)
            elif op.code == "handover":
                yield "handover"
            elif (result := self._execute(op, args)) is not None:
                self.values[op] = result
        return True

    def _execute(self, op: Op, args: Sequence[Any]) -> Any:
        self.executed += 1
        try:
            return getattr(self, f"_{op.code}")(op, *args)
        except KernelFault as fault:
            fault.args = (f"{op.line}: {fault}",) if op.line else fault.args
            raise

    def _const(self, op: Op, number: float | None = None) -> Array:
        element = np.array(op.attr if number is None else number, NUMPY_TYPES[op.dtype])
        return np.broadcast_to(element, (len(self.threads), op.width))

    def _scalar(self, op: Op) -> Array:
        return self._const(op, self.scalars[op.attr])

    def _thread_id(self, op: Op) -> Array:
        return (self.threads % self.kernel.threads).astype(np.int32)[:, None]

    def _group_id(self, op: Op) -> Array:
        return (self.threads // self.kernel.threads).astype(np.int32)[:, None]

    def _take(self, op: Op, x: Array) -> Array:
        return x[:, list(op.attr)]

    def _concat(self, op: Op, *parts: Array) -> Array:
        return np.concatenate(parts, axis=1)

    def _bitcast(self, op: Op, x: Array) -> Array:
        return np.asarray(np.ascontiguousarray(x).view(NUMPY_TYPES[op.dtype]))

    def _convert(self, op: Op, x: Array) -> Array:
        if op.args[0].dtype is BF16:
            return _widen(x)
        if op.dtype is BF16:
            bits = x.view(np.uint32)
            return np.where(np.isnan(x), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        return x.astype(NUMPY_TYPES[op.dtype])

    def _to_integer(self, op: Op, x: Array) -> Array:
        limits = np.iinfo(NUMPY_TYPES[op.dtype])
        whole = np.maximum(np.nan_to_num(x), limits.min).astype(limits.dtype)
        return np.where(x >= -float(limits.min), limits.max, whole)

    def _narrow_fp8(self, op: Op, x: Array) -> Array:
        target = self.kernel.target
        return fp8.narrow(x, dialect(op.attr, target), saturates=target.fp8_saturates)

    def _widen_fp8(self, op: Op, words: Array) -> Array:
        return fp8.widen(words, dialect(op.attr, self.kernel.target))

    def _widen_scaled_fp8(self, op: Op, words: Array, scale: Array) -> Array:
        return fp8.scaled(self._widen_fp8(op, words), scale)

    def _exchange(self, op: Op, x: Array) -> Array:
        wave = self.kernel.target.wave_size
        self._require_together(wave, "a cross-lane operation")
        return x.reshape(-1, wave, op.width)[:, [op.attr.source(lane) for lane in range(wave)]].reshape(x.shape)

    def _mma(self, op: Op, a: Array, b: Array, c: Array) -> Array:
        self._require_together(self.kernel.target.wave_size, "a matrix operation")
        a, b = (_widen(x) if op.args[0].dtype is BF16 else x for x in (a, b))
        if self.kernel.target.matrix_flushes:
            a, b = _flush(a), _flush(b)
        return matrix.execute(op.attr, a, b, c)

    def _ldmatrix(self, op: Op, offset: Array, mask: Array) -> Array:
        self._require_together(32, "ldmatrix")
        return matrix.ldmatrix(self._load(op, offset, mask), transposed=op.code != "ldmatrix")

    _ldmatrix_trans = _ldmatrix

    def _ds_read_tr(self, op: Op, offset: Array, mask: Array) -> Array:
        self._require_together(64, "a transposing read")
        return matrix.ds_read_tr(self._load(op, offset, mask))

    def _wgmma(self, op: Op, offset: Array, *operands: Array) -> Pending:
        warpgroups = self.running.reshape(-1, self.kernel.threads)
        self._require_together(128, "wgmma", np.pad(warpgroups, ((0, 0), (0, -self.kernel.threads % 128))))
        batch, steps, lane = op.attr, len(op.attr.displacements), self.threads[:, None] % 32
        total = operands[steps] if operands[steps:] else np.zeros((len(lane), op.width), np.float32)
        load, everyone = Op("wgmma", dtype=BF16, width=8, attr=Access(batch.buffer, 0, 8)), np.ones_like(lane, bool)

        def finish() -> Array:
            parts = np.split(total, op.width // 4, axis=1)
            for a, displacement in zip(operands, batch.displacements, strict=False):
                for tile in range(op.width // 8):
                    rows = self._load(load, matrix.wgmma_rows(offset + displacement, lane, tile, batch), everyone)
                    for i, b in enumerate(np.split(_widen(matrix.ldmatrix(rows, batch.transposed)), 2, 1), 2 * tile):
                        parts[i] = matrix.execute("mma.sync", _widen(a), b, parts[i])
            return np.concatenate(parts, axis=1)

        return finish

    def _await_wgmma(self, op: Op, finish: Pending) -> Array:
        """Shared memory is read as late as it may be, so a buffer that is given back too soon shows as a race."""
        return finish()

    def _load(self, op: Op, offset: Array, mask: Array) -> Array:
        lanes, cells = self._touch(op, offset, mask)
        loaded = np.zeros((len(self.threads), op.width), NUMPY_TYPES[op.dtype])
        loaded[lanes] = self.memories[op.attr.buffer].read(cells, op.width)
        return loaded

    def _store(self, op: Op, offset: Array, mask: Array, value: Array) -> None:
        lanes, cells = self._touch(op, offset, mask)
        self.memories[op.attr.buffer].write(cells, value[lanes])

    def _copy(self, op: Op, source: Array, destination: Array, mask: Array) -> None:
        """It may land at any time before the wait, so until then its destination holds NaN, in any type of float."""
        load, store = (
            Op(code, (), x.buffer.dtype, x.width, x) for code, x in zip(("load", "store"), op.attr, strict=True)
        )
        value = self._bitcast(store, self._load(load, source, mask))
        all_ones = np.full(value.shape, -1, f"i{store.dtype.size}").view(value.dtype)
        self._store(store, destination, np.ones_like(mask), all_ones)
        self.copies.append((store, destination, self.running[:, None], value))

    def _await_copies(self, op: Op) -> None:
        copies, self.copies = self.copies, []
        for store, destination, lanes, value in copies:
            self._store(store, destination, lanes, value)
            if (others := lanes & ~self.running[:, None]).any():
                self.copies.append((store, destination, others, value))

    def _arrive(self, op: Op, offset: Array, mask: Array, last: Array) -> Array:
        memory, lanes = self.memories[op.attr.buffer], np.flatnonzero(self.running & mask[:, 0])
        groups, earlier = self.threads[lanes] // self.kernel.threads, np.zeros_like(last)
        cells = memory.locate(op.code, op.attr, offset[lanes, 0] + op.attr.displacement, groups)
        for lane, group, cell in zip(lanes, groups, cells, strict=True):
            earlier[lane] = count = memory.cells[cell]
            memory.cells[cell] = 0 if count >= last[lane, 0] else count + 1
            self.arrivals.counter[group], self.arrivals.barriers[group] = cell, self.barriers[lane]
            self.arrivals.is_last[group] = count == last[lane, 0]
        return earlier

    def _prefetch(self, op: Op, offset: Array, mask: Array) -> None:
        self._touch(op, offset, mask)

    def _touch(self, op: Op, offset: Array, mask: Array) -> tuple[Array, Array]:
        access, lanes = op.attr, np.flatnonzero(self.running & mask[:, 0])
        memory = self.memories[access.buffer]
        offsets = offset[lanes, 0].astype(np.int64) + access.displacement
        cells = memory.locate(op.code, access, offsets, lanes // self.kernel.threads)
        if op.code != "prefetch" and access.buffer in self.watched:
            epochs = self.clocks.epochs.repeat(self.kernel.target.wave_size)
            who = (x[lanes] for x in (self.threads, self.barriers, self.cluster_barriers, self.wave_barriers, epochs))
            touch = Touch(
                access.buffer.name, op.code == "store", op.code == "wgmma", access.size, memory.addresses(cells), *who
            )
            memory.touches.append(touch)
        return lanes, cells

    def _cell(self, op: Op, initial: Array) -> Array:
        return initial

    def _get(self, op: Op, cell: Array) -> Array:
        return cell

    def _set(self, op: Op, cell: Array, value: Array) -> None:
        self.values[op.args[0]] = np.where(self.running[:, None], value, cell)

    def _when(self, op: Op, condition: Array) -> Running:
        outer = self.running
        self.running = outer & condition[:, 0]
        entered = bool(self.running.any()) and (yield from self._run(op.body))
        self.running = outer
        return entered

    def _loop(self, op: Op, start: Array, stop: Array) -> Running:
        self.values[op] = start
        while (yield from self._when(op, self.values[op] < stop)):
            self.values[op] = self.values[op] + op.attr
        return True

    def _role(self, op: Op, condition: Array) -> None:
        members = self.running & condition[:, 0]
        self.roles += [(self._run(op.body), members)] * bool(members.any())
        self.running = self.running & ~members

    def _mbarrier_init(self, op: Op, offset: Array, mask: Array, lanes: Array) -> None:
        for name, lane in self._mbarriers(op, offset, self.running & mask[:, 0]):
            self.clocks.init(name, lanes[lane, 0] // 32)

    def _mbarrier_arrive(self, op: Op, offset: Array, mask: Array) -> None:
        self._require_together(32, "an arrival at an mbarrier", arriving := self.running & mask[:, 0])
        for name, lane in self._mbarriers(op, offset, arriving & (self.threads % 32 == 0)):
            self.clocks.arrive(name, lane // 32)

    def _mbarrier_wait(self, op: Op, offset: Array, mask: Array, parity: Array) -> Running:
        """A wave takes what is published as soon as it can, so one that waits for too early a phase shows as a race."""
        self._require_together(32, "a wait at an mbarrier")
        waiting = self._mbarriers(op, offset, self.running & (self.threads % 32 == 0))
        while True:
            for name, lane in [x for x in waiting if self.clocks.is_complete(x[0], parity[x[1], 0])]:
                self.clocks.acquire(name, lane // 32)
                waiting.remove((name, lane))
            if not waiting:
                return True
            yield "mbarrier"

    def _mbarriers(self, op: Op, offset: Array, mask: Array) -> list[tuple[tuple[str, int], int]]:
        """Each lane in the mask, after the mbarrier that it names."""
        access, lanes = op.attr, np.flatnonzero(mask)
        offsets = offset[lanes, 0] + access.displacement
        cells = self.memories[access.buffer].locate(op.code, access, offsets, lanes // self.kernel.threads)
        return [((access.buffer.name, cell), lane) for cell, lane in zip(cells.tolist(), lanes.tolist(), strict=True)]

    def _proxy_fence(self, op: Op) -> None:
        for wave in np.flatnonzero(self.running[::32]).tolist():
            self.clocks.fence(wave)

    def _wave_barrier(self, op: Op) -> None:
        self._require_together(self.kernel.target.wave_size, "a wave's barrier")
        self.wave_barriers = self.wave_barriers + self.running

    def _barrier(self, op: Op | None = None) -> None:
        self._require_together(self.kernel.threads, "a barrier")
        self.barriers = self.barriers + self.running

    def _cluster_barrier(self, op: Op) -> None:
        self._require_together(self.kernel.threads * self.kernel.cluster, "a cluster's barrier")
        self._barrier(op)
        self.cluster_barriers = self.cluster_barriers + self.running

    def _pdl_launch_dependents(self, op: Op) -> None:
        """Nothing overlaps here. `check_dependent_launch` covers what could go wrong if launches did."""

    _pdl_wait = _schedule_fence = _pdl_launch_dependents

    def _require_together(self, count: int, what: str, running: Array | None = None) -> None:
        running = (self.running if running is None else running).reshape(-1, count)
        if (running.any(axis=1) != running.all(axis=1)).any():
            raise KernelFault(f"{what} is reached by only some of its {count} threads")
