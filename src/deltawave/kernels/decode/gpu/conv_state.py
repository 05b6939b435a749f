"""The conv over a row's several tokens. A thread carries the conv state of its own channels in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from deltawave.compiler.control import Cell
from deltawave.compiler.ir import F32
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value
from deltawave.kernels.decode.gpu.lanes import Run
from deltawave.kernels.layer.arguments import Head
from deltawave.kernels.layer.conv import Filter, first_channel, load_conv_state, store_conv_state
from deltawave.kernels.layer.rows import Row


class _Channel(NamedTuple):
    name: str
    run: Run
    number: Index
    convolve: Filter
    past: list[Cell]


class CarriedConvState:
    def __init__(self, head: Head, row: Row, runs: Iterable[tuple[str, Run]]) -> None:
        self._writes_keys, self._channels = head.member < 1, []
        for name, run in runs:
            number = first_channel(head, name) + run.start
            past = load_conv_state(head.args, row, number, 1, run.mask & row.has_initial_state)
            cells = [Cell(x.to(F32)) for x in past]
            self._channels.append(_Channel(name, run, number, Filter(head.args, number, 1, run.mask), cells))

    def advance(self, head: Head) -> list[tuple[str, Run, Value]]:
        """Take in this token, and give each channel's result."""
        results = []
        for name, run, _, convolve, past in self._channels:
            window = [*(cell.get() for cell in past), head[name][run.start].load(mask=run.mask).to(F32)]
            for cell, x in zip(past, window[1:], strict=True):
                cell.set(x)
            results.append((name, run, convolve(window)))
        return results

    def store(self, place: Callable[[Index], Tensor], mask: Mask = True) -> None:
        """All of a key head's workgroups must have read the old one."""
        for name, run, number, _, past in self._channels:
            writes = mask & run.mask & (name == "v" or self._writes_keys)
            store_conv_state(place(number), [cell.get() for cell in past], writes)
