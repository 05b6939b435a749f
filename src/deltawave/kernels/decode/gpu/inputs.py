"""How a head's q, k, v, decay and norm gain reach the lanes: each by its own loads, or once through shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from deltawave.compiler.control import barrier, cluster_barrier, when
from deltawave.compiler.ir import F32
from deltawave.compiler.tensor import Tensor, prefetching
from deltawave.compiler.values import Index, Mask, Value
from deltawave.kernels.decode.gpu.lanes import Lanes, Run, gather, load_runs
from deltawave.kernels.layer import gate, norm
from deltawave.kernels.layer.arguments import Head
from deltawave.kernels.layer.conv import Window, load_input
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.rows import Row

CONVOLVED = ("q", "k", "v")


class Inputs:
    def __init__(self, lanes: Lanes, head: Head, row: Row) -> None:
        self._lanes, self._head, self._row, self._spec = lanes, head, row, lanes.spec
        self._sizes, self._compute = vector_sizes(lanes.spec.request), partial(compute, head, row)
        self._staged: dict[str, Tensor] = {}
        self._windows: list[tuple[str, Window]] = []

    def read(self, name: str, runs: list[Run]) -> Value:
        if name in self._staged:
            return load_runs(self._staged[name], runs)
        return gather(runs, partial(self._compute, name)) if name in self._sizes else gate.decay(self._head)

    def prefetch(self) -> None:
        with prefetching():
            gate.beta(self._head)
            if "decay" not in self._sizes:
                gate.decay(self._head)
            for name, channel in deal(self._lanes, self._sizes):
                self._compute(name, *channel)

    def start_conv(self) -> None:
        """Each thread takes the windows of the channels that it will shift, and with `conv_once` convolves them."""
        config = self._spec.config
        for name, channel in deal(self._lanes, self._sizes):
            if name in CONVOLVED:
                window = Window.of_head(self._head, self._row, name, *channel)
                self._windows.append((name, window))
            if config.has("norm_gate_once" if name == "gain" else "conv_once"):
                value = window.convolve() if name in CONVOLVED else self._compute(name, *channel)
                staged = self._staged.setdefault(name, Tensor.shared(name, F32, self._sizes[name]))
                with when(channel.mask):
                    staged[channel.start].store(value)
        if self._staged:
            self._await_readers()

    def shift_conv_state(self) -> None:
        if not self._staged:
            self._await_readers()
        for name, window in self._windows:
            if name == "v" or self._spec.request.group == 1:
                window.shift()
            elif not self._spec.defers_key_shift:
                window.shift(self._head.member < 1)

    def _await_readers(self) -> None:
        (cluster_barrier if self._spec.cluster > 1 else barrier)()


def vector_sizes(request: Request) -> dict[str, int]:
    sizes = {"q": request.key_dim, "k": request.key_dim, "v": request.value_dim}
    sizes |= {"decay": request.key_dim} if request.kind == "kda" else {}
    return sizes | ({"gain": request.value_dim} if request.norm else {})


def deal(lanes: Lanes, sizes: dict[str, int]) -> Iterator[tuple[str, Run]]:
    """One vector after another across the threads, so that a large workgroup's waves share the work."""
    dealt = 0
    for name, size in sizes.items():
        yield from ((name, channel) for channel in lanes.channels(size, dealt))
        dealt += size


def compute(head: Head, row: Row, name: str, start: Index, width: int, mask: Mask) -> Value:
    if name in CONVOLVED:
        return load_input(head, row, name, start, width, mask)
    return (gate.decay if name == "decay" else norm.gain)(head, start, width, mask)
