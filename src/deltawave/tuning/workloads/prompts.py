"""Prompts to be measured on, and the right answer for them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from deltawave import reference
from deltawave.kernels.family import Family
from deltawave.kernels.layer.example import CONV_WIDTH
from deltawave.ops.checks import TORCH_TYPES
from deltawave.ops.operation import Arguments
from deltawave.ops.parts import Conv, Norm
from deltawave.ops.prefill import prefill
from deltawave.runtime.interface import Runtime
from deltawave.tuning.accuracy import head_error, prefill_limit
from deltawave.tuning.shapes import Shape, layer
from deltawave.tuning.workloads import decays
from deltawave.tuning.workloads.base import Arm, Workload, WrongResult

_ANCHOR_TOKENS = 64
_BYTES_PER_CHANNEL = 24  # Of a token: the inputs, their f32 copies, the outputs and the workspace.
_SWEPT = {"long": (16, 1, 16384), "few": (4, 1, 4096), "many": (4, 8, 1024)}
"""For each band: the processors to a head, the rows, and their tokens. Stored results name these shapes.

`few`'s row is longer than its band's, so that the chunks outweigh the launch; its candidates never cut it.
"""


class Prompts(Workload):
    """A plain layer gets what the peers' kernels take: q and k normalised, and g and beta ready, in f32.

    One with conv or norm gets what a model has, q, k and v being views of one projection, and does all the rest.
    """

    count = 4
    """The calls in a graph. They share their tensors, so the caches are as warm as the size lets them be."""

    method, summarises_each_peer = "bf16 inputs; one call", True

    def __init__(self, family: Family[Any], shape: Shape, runtime: Runtime) -> None:
        super().__init__(family, shape, runtime)
        request, random, self.lengths = self.request, self._random, shape.lengths
        tokens, heads = sum(self.lengths), request.value_heads
        per_token = [heads, request.key_dim] if request.kind == "kda" else [heads]
        self.qkv, self.a, self.b = random(tokens, request.channels), random(tokens, *per_token), random(tokens, heads)
        self.widths = [request.key_heads * request.key_dim] * 2 + [heads * request.value_dim]
        q, k, v = self.qkv.split(self.widths, 1)
        self.q, self.k = (x.unflatten(1, (-1, request.key_dim)) for x in (q, k))
        self.v, self.out = v.unflatten(1, (heads, -1)), v.new_empty(tokens, heads, request.value_dim)
        self.edges = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=self.device)
        self.initial = random(shape.batch, heads, request.value_dim, request.key_dim).to(TORCH_TYPES[request.state])
        self.state = self.initial.mT.contiguous().mT if request.layout == "dv" else self.initial.clone()
        self.initial_conv_state = random(shape.batch, CONV_WIDTH - 1, request.channels).mT
        self.parts: dict[str, Any] = {"l2norm": request.fused}
        rates = decays.rates(shape.decays, torch.rand(per_token, generator=self._generator, device=self.device))
        if request.fused:
            self.parts["gate"] = decays.gate(shape, rates, 0.1 * random(heads).float())
        else:
            self.q, self.k = (functional.normalize(x.float(), dim=-1).bfloat16() for x in (self.q, self.k))
            self.v, self.a = self.v.contiguous(), decays.log_decays(rates, self.a)
            self.b = shape.beta_scale * self.b.float().sigmoid()
        if request.conv:
            self.parts["conv"] = Conv(self.initial_conv_state.clone(), 0.5 * random(request.channels, CONV_WIDTH))
        if request.norm:
            self.parts["norm"] = Norm(
                random(*self.v.shape), 1 + 0.1 * random(request.value_dim), 1e-6, shape.activation
            )

    @staticmethod
    def needed_bytes(shape: Shape) -> int:
        channels = shape.request.channels + shape.request.value_heads * shape.request.decays
        return shape.batch * shape.tokens * channels * _BYTES_PER_CHANNEL + 16 * shape.moved_bytes

    @classmethod
    def label(cls, shape: Shape) -> str:
        return f"{shape.case} {shape.heads} prefill {shape.prompts}"

    @classmethod
    def to_sweep(cls, layers: Sequence[Shape], band: str | None, processors: int) -> Sequence[Shape]:
        """With as many heads as the band means on this GPU."""
        (share, rows, tokens), request = _SWEPT[band or "many"], layers[0].request
        heads = max(2, processors // share // 2 * 2)
        return [replace(layer(request.kind, heads // request.group, heads), batch=rows, tokens=tokens)]

    def arguments(self, number: int) -> Arguments:
        return (
            {name: getattr(self, name) for name in (*"qkvab", "state", "out")} | {"cu_seqlens": self.edges} | self.parts
        )

    def facts(self, arm: Arm, us: float) -> dict[str, Any]:
        shape, workspace = self.shape, self.peak_bytes(arm)
        sizes = {"rows": shape.batch, "tokens": shape.tokens, "shortest": shape.shortest, "total_tokens": len(self.v)}
        return sizes | {"decays": shape.decays, "lower_bound": shape.lower_bound, "workspace_bytes": workspace}

    def check(self, arm: Arm) -> float:
        expected = self._expected
        self._restore()
        results = {"output": self._by_head(arm.call(0).reshape(self.v.shape))}
        results["state"] = self.state if arm.new_state is None else arm.new_state()
        return self._worst_error(arm, results, expected, prefill_limit(self.v.dtype))

    @functools.cached_property
    def _expected(self) -> dict[str, Tensor]:
        """The reference is too slow for whole prompts. It checks the start of a run in f32, which checks the arms."""
        self._restore()
        q, k, v = (x.float() for x in (self.q, self.k, self.v))
        state = self.state.to(torch.float32, copy=True)
        out = self._by_head(prefill(q, k, v, self.a, self.b, state, cu_seqlens=self.edges, **self.parts))
        self._restore()
        start = torch.tensor([0, min(_ANCHOR_TOKENS, self.lengths[0])]).to(self.edges)
        q, k, v, a, b = (x[: start[1]] for x in (q, k, v, self.a, self.b))
        parts = self.parts | {x: replace(y, z=y.z[: start[1]]) for x, y in self.parts.items() if x == "norm"}
        anchor = reference.prefill(q, k, v, a, b, self.initial[:1].double(), cu_seqlens=start, **parts)
        if (error := head_error(out[:1, :, : start[1]], anchor.transpose(0, 1)[None])) > prefill_limit(torch.float32):
            raise WrongResult(f"in f32, the output differs from the reference by {error:.1e}")
        return {"output": out, "state": state}

    def _restore(self) -> None:
        self.state.copy_(self.initial)
        self.out.fill_(torch.nan)
        if self.request.conv:
            self.parts["conv"].state.copy_(self.initial_conv_state)

    def _by_head(self, out: Tensor) -> Tensor:
        """`[rows, Hv, T, DV]`, padded with zeros, so that a wrong short row does not hide among long ones."""
        return pad_sequence(list(out.split(self.lengths)), batch_first=True).transpose(1, 2)
