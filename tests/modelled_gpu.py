"""GPUs for the sweep's child processes: the simulator computes, and a formula with a known best gives the times."""

import math
import multiprocessing
import os

from backends import HOPPER

from deltawave import reference
from deltawave.compiler.ir import walk
from deltawave.runtime.simulator import SimulatorRuntime
from deltawave.tuning import timing

CRASHING_REGISTERS, WRONG_REGISTERS, BEST_REGISTERS = 64, 80, 96


def start_workers_with_torch_loaded(monkeypatch):
    """A sweep starts a worker after every crash, and importing torch is most of that worker's time."""
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["torch", "deltawave.tuning.workers"])
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: server)


class ModelledGpu(SimulatorRuntime):
    """It likes 96 registers and no hints; one wave for a batch of 1, and two for more. Fewer registers go wrong."""

    def __init__(self, device=None):
        super().__init__(HOPPER)
        self.recording = None
        if multiprocessing.parent_process():  # A formula has no cache to flush.
            timing._flush_cache = lambda device: None

    def _bind(self, kernel, function, grid, scalars, sizes):
        if kernel.max_registers == CRASHING_REGISTERS:
            os._exit(1)
        scale = scalars["scale"] * (1.02 if kernel.max_registers == WRONG_REGISTERS else 1)
        run = super()._bind(kernel, function, grid, {**scalars, "scale": scale}, sizes)
        hints = sum(getattr(op.attr, "hint", None) == "streaming" for op in walk(kernel.body))
        cost = 3 + abs(math.log2(kernel.threads / (32 if scalars["rows"] == 1 else 64))) + hints
        cost -= {BEST_REGISTERS: 1, WRONG_REGISTERS: 2}.get(kernel.max_registers, 0)
        return lambda addresses: run(addresses) if self.recording is None else self.recording.append(cost * 1e-6)

    def record(self, work):
        costs = self.recording = []
        work()
        self.recording = None
        return lambda: sum(costs)

    def time(self, work):
        return work()


class TiredGpu(ModelledGpu):
    """What was best now fails."""

    def _bind(self, kernel, *rest):
        if kernel.max_registers == BEST_REGISTERS and kernel.threads == 32:
            raise OSError("the fan has stopped")
        return super()._bind(kernel, *rest)


def with_a_corrupted_reference(device=None):
    right = reference.decode
    reference.decode = lambda **arguments: right(**arguments) * 1.1
    return ModelledGpu()


class ModelledPrefillGpu(ModelledGpu):
    """More waves are faster, but at a head size of 128 the kernel with three preparers goes wrong."""

    def _bind(self, kernel, function, grid, scalars, sizes):
        scale = scalars["scale"] * (1.1 if "prefill" in kernel.name and kernel.threads == 32 * (8 + 3) else 1)
        run = SimulatorRuntime._bind(self, kernel, function, grid, {**scalars, "scale": scale}, sizes)
        return lambda addresses: run(addresses) if self.recording is None else self.recording.append(1 / kernel.threads)
