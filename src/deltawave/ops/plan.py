"""Plans: all that follows from a call's layouts and options, worked out once so that the next one just launches."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deltawave.compiler.ir import Kernel
from deltawave.compiler.tensor import Operand, stride_name
from deltawave.kernels.journal.records import RECORDS
from deltawave.kernels.request import Operands
from deltawave.ops.indices import IndexRules
from deltawave.ops.overlap import refuse_overlap
from deltawave.ops.views import View, input_operand, is_dense, pool_operand, weight_operand
from deltawave.runtime.interface import Runtime

_POOLS = ("state", "taps", "next_state", "next_taps", "snapshot_state", "snapshot_taps", *RECORDS)
_LINE_BYTES = 128
_WEIGHTS = ("A_log", "dt_bias", "conv_weight", "conv_bias", "norm_weight")


@dataclass(frozen=True)
class Arrangement:
    """A checked call: its tensors, with the kernel's axes and in the order of their addresses, and its numbers."""

    runtime: Runtime
    views: Mapping[str, View]
    vectors: frozenset[str]
    """The inputs, and `out`, whose last axis is worth reading in vectors."""
    scalars: Mapping[str, float]
    rules: IndexRules
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    workspace: tuple[str, ...] = ()
    """The last of the views, which each call allocates for itself."""

    @property
    def is_dense(self) -> bool:
        aligned = self.runtime.target.is_gpu
        inputs = ((name, view) for name, view in self.views.items() if name not in _POOLS + _WEIGHTS)
        return all(is_dense(view, is_vector=name in self.vectors, needs_alignment=aligned) for name, view in inputs)

    @property
    def conv_width(self) -> int:
        return self.views["conv_weight"].shape[1] if "conv_weight" in self.views else 0

    def refuse_overlap(self) -> None:
        written = [view for name, view in self.views.items() if name == "out" or name in _POOLS]
        if "next_state" in self.views:
            written.remove(self.views["state"])
        refuse_overlap(list(self.views.values()), written)

    def operands(self, *, dense: bool) -> Operands:
        def operand(name: str, view: View) -> Operand:
            if name in _POOLS + _WEIGHTS:
                return pool_operand(view) if name in _POOLS else weight_operand(view)
            if name in self.workspace:
                return Operand(view.dtype, (None, *view.strides[1:]), aligned=True)
            return input_operand(view, is_vector=name in self.vectors, dense=dense)

        return tuple((name, operand(name, view)) for name, view in self.views.items())


class Plan:
    def __init__(self, call: Arrangement, launches: Sequence[tuple[Kernel, int]]) -> None:
        """`launches` are the kernels to run, in order, each with its grid."""
        views = list(call.views.values())
        call.refuse_overlap()
        scalars = dict(call.scalars)
        for name, view in call.views.items():
            scalars |= {stride_name(name, axis): stride * (size > 1) for axis, (size, stride) in enumerate(view.axes)}
        sizes = [view.span for view in views]
        self._launches = [call.runtime.bind(kernel, grid, scalars, sizes) for kernel, grid in launches if grid]
        spans = (-(-call.views[name].span // _LINE_BYTES) * _LINE_BYTES for name in call.workspace)
        *self._workspace_offsets, self._workspace_bytes = itertools.accumulate(spans, initial=0)
        self.rules, self.reads_indices = call.rules, not call.runtime.target.is_gpu
        self._out = call.out_shape, call.out_dtype, torch.device(call.runtime.device)

    def run(self, addresses: list[int], out: Tensor | None, indices: tuple[Any, ...], validate: bool) -> Tensor:
        """`addresses` starts with that of `out`, if there is one."""
        if validate or self.reads_indices:
            self.rules.check(*indices, races=validate)
        if out is None:
            shape, dtype, device = self._out
            out = torch.empty(shape, dtype=dtype, device=device)
            addresses.insert(0, out.data_ptr())
            if not addresses[0] and out.numel():
                raise TypeError("the output is a tensor without memory, as a fake mode makes; a call needs real ones")
        if self._workspace_offsets:
            # It is freed on return, which is safe: whatever gets the memory next is queued behind our launches.
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._out[2])
            addresses += [workspace.data_ptr() + offset for offset in self._workspace_offsets]
        for launch in self._launches:
            launch(addresses)
        return out

    def launch(self, addresses: list[int]) -> None:
        """For a call that has no output and no workspace."""
        for launch in self._launches:
            launch(addresses)


def new_output_view(dtype_of: View, shape: Sequence[int]) -> View:
    """The layout of the output that `Plan.run` allocates."""
    strides = torch.empty(shape, device="meta").stride()
    return View("out", dtype_of.dtype, tuple(shape), strides, address=0)
