"""Several tokens with a conv or a norm pass through shared memory, a block at a time.

So a block waits for global memory once, and its tokens go through the recurrence with no barrier between them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from deltawave.compiler.control import barrier, cluster_barrier, loop, when
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import minimum
from deltawave.compiler.tensor import Tensor, prefetching
from deltawave.compiler.values import Index, Mask, Value, as_value
from deltawave.kernels.decode.gpu.conv_state import CarriedChannel
from deltawave.kernels.decode.gpu.inputs import CONVOLVED, compute, deal, vector_sizes
from deltawave.kernels.decode.gpu.lanes import Lanes, Run, load_runs
from deltawave.kernels.decode.gpu.outputs import inverse_rms_in_wave, store_runs
from deltawave.kernels.layer import gate
from deltawave.kernels.layer.arguments import Head
from deltawave.kernels.layer.rows import Row

BLOCK = 4


@dataclass(frozen=True)
class StagedToken:
    """One token's part of the shared memory."""

    lanes: Lanes
    parts: dict[str, Tensor]

    def read(self, name: str, runs: list[Run]) -> Value:
        part = self.parts[name]
        return load_runs(part, runs) if part.strides else part.load()

    def put(self, runs: list[Run], outputs: Value) -> None:
        store_runs(self.parts["out"], runs, outputs, self.lanes.leads_team)


class Blocks:
    def __init__(self, lanes: Lanes, head: Head, row: Row) -> None:
        self._lanes, self._head, self._row, request = lanes, head, row, lanes.spec.request
        sizes = vector_sizes(request)
        self._channels = [
            (name, run, CarriedChannel(head, row, name, run) if request.conv and name in CONVOLVED else None)
            for name, run in deal(lanes, sizes)
        ]
        self._scalars = [name for name in ("b", "decay") if name not in sizes]
        self._shared = {name: Tensor.shared(name, F32, BLOCK) for name in self._scalars}
        for name, size in (sizes | {"out": request.value_dim}).items():
            self._shared[name] = Tensor.shared(name, F32, BLOCK, size)
        with when(as_value(row.first_token, I32) < row.stop_token), prefetching():
            list(self._load(as_value(row.first_token, I32), row.stop_token))
        if lanes.spec.cluster > 1:
            cluster_barrier()

    @contextmanager
    def each_token(self, first: Index, stop: Index) -> Iterator[StagedToken]:
        with loop(first, stop, BLOCK) as token:
            start = as_value(token, I32)
            count = minimum(stop - start, BLOCK)
            self._stage(start, stop, count)
            barrier()
            with loop(0, count) as i:
                yield StagedToken(self._lanes, {name: x[i] for name, x in self._shared.items()})
            barrier()
            self._store_outputs(start, count)
            barrier()

    def store_conv_state(self, place: Callable[[Index], Tensor], mask: Mask = True) -> None:
        for _, _, conv in self._channels:
            if conv and not self._lanes.spec.defers_key_shift:
                conv.store(place, mask)

    def _load(self, start: Value, stop: Index) -> Iterator[list[Value]]:
        """Each of a thread's channels over the block, and then one token's scalars. Past `stop`, the last repeats."""
        *heads, own = (
            replace(self._head, token=minimum(start + i, stop - 1)) for i in (*range(BLOCK), self._lanes.thread % BLOCK)
        )
        for name, run, conv in self._channels:
            yield [
                head[name][run.start].load(mask=run.mask).to(F32) if conv else compute(head, self._row, name, *run)
                for head in heads
            ]
        yield [own["b"].load().to(F32) if name == "b" else gate.decay(own) for name in self._scalars]

    def _stage(self, start: Value, stop: Index, count: Value) -> None:
        (*vectors, scalars), thread = self._load(start, stop), self._lanes.thread
        for (name, run, conv), values in zip(self._channels, vectors, strict=True):
            for i, value in enumerate(conv.convolve(values, count) if conv else values):
                self._shared[name][i, run.start].store(value, mask=run.mask)
        for name, value in zip(self._scalars, scalars, strict=True):
            self._shared[name][thread].store(value, mask=thread < BLOCK)

    def _store_outputs(self, start: Value, count: Value) -> None:
        """A wave takes a token."""
        lanes, size = self._lanes, self._lanes.spec.request.value_dim
        with loop(lanes.wave, count, lanes.spec.tile.waves) as i:
            out, head = self._shared["out"][i], replace(self._head, token=start + i)
            scale = inverse_rms_in_wave(lanes, out, size) if "gain" in self._shared else None
            for first in range(0, size, wave := lanes.spec.target.wave_size):
                channel, mask = lanes.lane + first, first + wave <= size or lanes.lane < size - first
                o = out[channel].load(mask=mask)
                if scale is not None:
                    o = o * scale * self._shared["gain"][i, channel].load(mask=mask)
                head["out"][channel].store(self._row.result(o), mask=mask)
