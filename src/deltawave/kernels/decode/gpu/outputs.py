"""The three ways from a lane's outputs to memory: as they are, normalised in registers, or through shared memory."""

from __future__ import annotations

import functools

from deltawave.compiler.control import barrier, when
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import dot, fma
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Mask, Value, constant, select
from deltawave.kernels.decode.gpu.inputs import Inputs
from deltawave.kernels.decode.gpu.lanes import Lanes, Run
from deltawave.kernels.layer.arguments import Head
from deltawave.kernels.layer.norm import inverse_rms
from deltawave.kernels.layer.rows import Row


class Outputs:
    """Without a norm. Each pass calls `begin` before it stores any state, so loads made there go out early."""

    def __init__(self, lanes: Lanes, head: Head, row: Row, inputs: Inputs) -> None:
        self.lanes, self.head, self.row, self.inputs = lanes, head, row, inputs
        self.size = lanes.spec.request.value_dim

    def begin(self, runs: list[Run]) -> None:
        self.runs = runs

    def put(self, outputs: Value) -> None:
        store_runs(self.head["out"], self.runs, self.row.result(outputs), self.lanes.leads_team)

    def finish(self) -> None:
        pass


class NormedInRegisters(Outputs):
    """Only the waves' sums of squares cross shared memory."""

    def begin(self, runs: list[Run]) -> None:
        super().begin(runs)
        self.gains = self.inputs.read("gain", runs)

    def put(self, outputs: Value) -> None:
        lanes, waves = self.lanes, self.lanes.spec.tile.waves
        pieces = zip(self.runs, outputs.split(self.runs[0].width), strict=True)
        squares = functools.reduce(Value.__add__, (select(run.mask, dot(o, o), 0.0) for run, o in pieces))
        squares = lanes.sum_over_wave_rows(squares)
        if waves > 1:
            by_wave = Tensor.shared("squares", F32, waves)
            by_wave[lanes.wave].store(squares, mask=lanes.lane == 0)
            barrier()
            squares = functools.reduce(Value.__add__, by_wave.load(waves))
        super().put(outputs * inverse_rms(squares, self.size) * self.gains)


class NormedInSharedMemory(Outputs):
    """Each wave that stores sums all the squares itself, in an order that no tile changes."""

    def __init__(self, lanes: Lanes, head: Head, row: Row, inputs: Inputs) -> None:
        super().__init__(lanes, head, row, inputs)
        self.shared = Tensor.shared("outputs", F32, self.size)
        self.channels = lanes.channels(self.size)
        self.gains = inputs.read("gain", self.channels)

    def put(self, outputs: Value) -> None:
        store_runs(self.shared, self.runs, outputs, self.lanes.leads_team)

    def finish(self) -> None:
        lanes, wave = self.lanes, self.lanes.spec.target.wave_size
        barrier()
        with when(lanes.spec.threads <= self.size or lanes.wave * wave < self.size):
            scale = inverse_rms_in_wave(lanes, self.shared, self.size)
            for channel, gain in zip(self.channels, self.gains, strict=True):
                o = self.shared[channel.start].load(mask=channel.mask)
                self.head["out"][channel.start].store(self.row.result(o * scale * gain), mask=channel.mask)


def outputs_for(lanes: Lanes, head: Head, row: Row, inputs: Inputs) -> Outputs:
    spec = lanes.spec
    if not spec.request.norm:
        return Outputs(lanes, head, row, inputs)
    in_shared_memory = spec.config.has("out_lds") or spec.loops_over_rows
    return (NormedInSharedMemory if in_shared_memory else NormedInRegisters)(lanes, head, row, inputs)


def store_runs(tensor: Tensor, runs: list[Run], values: Value, mask: Mask) -> None:
    for run, value in zip(runs, values.split(runs[0].width), strict=True):
        tensor.starting_at(run.start).store(value, mask=mask & run.mask)


def inverse_rms_in_wave(lanes: Lanes, outputs: Tensor, size: int) -> Value:
    squares, wave = constant(0.0, F32), lanes.spec.target.wave_size
    for first in range(0, size, wave):
        o = outputs[lanes.lane + first].load(mask=first + wave <= size or lanes.lane < size - first)
        squares = fma(o, o, squares)
    return inverse_rms(lanes.sum_over_wave(squares), size)
