"""The conv over a row's several tokens. A thread carries the conv state of its own channels in registers."""

from __future__ import annotations

from collections.abc import Callable

from deltawave.compiler.control import Cell
from deltawave.compiler.ir import F32
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, select
from deltawave.kernels.decode.gpu.lanes import Run
from deltawave.kernels.layer.arguments import Head
from deltawave.kernels.layer.conv import Filter, first_channel, load_conv_state, store_conv_state
from deltawave.kernels.layer.rows import Row


class CarriedChannel:
    def __init__(self, head: Head, row: Row, name: str, run: Run) -> None:
        self._args, self._run, self._channel = head.args, run, first_channel(head, name) + run.start
        self._writes = run.mask & (name == "v" or head.member < 1)
        past = load_conv_state(head.args, row, self._channel, 1, run.mask & row.has_initial_state)
        self._past = [Cell(x.to(F32)) for x in past]

    def convolve(self, inputs: list[Value], count: Value) -> list[Value]:
        """Only the first `count` of the inputs, at least one, enter the conv state."""
        window = [*(cell.get() for cell in self._past), *inputs]
        for place, cell in enumerate(self._past):
            x = window[place + 1]
            for taken in range(2, len(inputs) + 1):
                x = select(count >= taken, window[place + taken], x)
            cell.set(x)
        convolve = Filter(self._args, self._channel, 1, self._run.mask)
        return [convolve(window[i : i + len(self._past) + 1]) for i in range(len(inputs))]

    def store(self, place: Callable[[Index], Tensor], mask: Mask) -> None:
        """All of a key head's workgroups must have read the old one."""
        store_conv_state(place(self._channel), [cell.get() for cell in self._past], mask & self._writes)
