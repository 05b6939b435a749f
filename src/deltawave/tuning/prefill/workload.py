"""Prompts to be measured on, and the right answer for them."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deltawave import reference
from deltawave.ops.checks import TORCH_TYPES
from deltawave.ops.parts import Conv, Gate, Norm
from deltawave.ops.prefill import prefill
from deltawave.runtime.devices import running_on
from deltawave.runtime.interface import Runtime
from deltawave.tuning.accuracy import head_error, prefill_limit
from deltawave.tuning.shapes import Prompts
from deltawave.tuning.workload import Arm, WrongResult

_ANCHOR_TOKENS = 64
_CONV_WIDTH = 4
_BYTES_PER_CHANNEL = 24  # Of a token: the inputs, their f32 copies, the outputs and the workspace.


def refuse_too_large(prompts: Prompts, runtime: Runtime) -> None:
    request = prompts.shape.request
    channels = request.channels + request.value_heads * request.key_dim * (request.kind == "kda")
    needed = prompts.rows * (
        prompts.length * channels * _BYTES_PER_CHANNEL + 16 * replace(prompts.shape, batch=1).moved_bytes
    )
    if needed > runtime.memory_bytes:
        sizes = f"about {needed / 2**30:.0f} GiB of memory, and {runtime.name} has {runtime.memory_bytes / 2**30:.0f}"
        raise ValueError(f"checking and timing {prompts} takes {sizes}")


class PromptWorkload:
    """A plain layer gets what the peers' kernels take: q and k normalised, and g and beta ready, in f32.

    One with conv or norm gets raw projections, and does all the rest itself.
    """

    count = 4
    """The calls in a graph. They share their tensors, so the caches are as warm as the size lets them be."""

    def __init__(self, prompts: Prompts, runtime: Runtime) -> None:
        self.prompts, self.request, self._runtime = prompts, prompts.shape.request, runtime
        shape, request, device, rows = prompts.shape, self.request, runtime.device, prompts.rows
        generator, tokens, heads = torch.Generator(device).manual_seed(0), rows * prompts.length, request.value_heads

        def random(*size: int) -> Tensor:
            return torch.randn(size, generator=generator, device=device).bfloat16()

        decays = [heads, request.key_dim] if request.kind == "kda" else [heads]
        self.q, self.k = (random(tokens, request.key_heads, request.key_dim) for _ in "qk")
        self.v, self.a, self.b = (
            random(tokens, heads, request.value_dim),
            random(tokens, *decays),
            random(tokens, heads),
        )
        self.edges, self.out = torch.arange(rows + 1, device=device) * prompts.length, torch.empty_like(self.v)
        self.initial = random(rows, heads, request.value_dim, request.key_dim).to(TORCH_TYPES[request.state])
        self.state = self.initial.mT.contiguous().mT if request.layout == "dv" else self.initial.clone()
        self._taps = random(rows, _CONV_WIDTH - 1, request.channels).mT
        self._parts: dict[str, Any] = {"l2norm": request.fused}
        if request.fused:
            rate, bias = 0.5 * random(heads).float(), random(*decays).float() - 3
            self._parts["gate"] = Gate(rate, bias, shape.lower_bound, shape.beta_scale)
        else:
            self.q, self.k = (functional.normalize(x.float(), dim=-1).bfloat16() for x in (self.q, self.k))
            self.a, self.b = functional.logsigmoid(self.a.float() + 3), shape.beta_scale * self.b.float().sigmoid()
        if request.conv:
            self._parts["conv"] = Conv(self._taps.clone(), 0.5 * random(request.channels, _CONV_WIDTH))
        if request.norm:
            self._parts["norm"] = Norm(
                random(*self.v.shape), 1 + 0.1 * random(request.value_dim), 1e-6, shape.activation
            )

    def ours(self, config: str | None = None) -> Arm:
        tensors = self.q, self.k, self.v, self.a, self.b, self.state
        call = functools.partial(prefill, *tensors, cu_seqlens=self.edges, out=self.out, config=config, **self._parts)
        return Arm(running_on(self._runtime)(lambda number: call()))

    def check(self, arm: Arm) -> float:
        """Run it from the starting state; the worst error, if the output and the state are within their limit."""
        expected = self._expected
        self._restore()
        out = arm.call(0).reshape(self.v.shape)
        results = self._by_head(out), self.state if arm.new_state is None else arm.new_state().reshape(self.state.shape)
        errors = [head_error(got, want) for got, want in zip(results, expected, strict=True)]
        for name, error in zip(("output", "state"), errors, strict=True):
            if error > (arm.tolerance or prefill_limit(self.v.dtype)):
                raise WrongResult(f"the {name} differs from the reference by {error:.1e}")
        return max(errors)

    @functools.cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        """The reference is too slow for whole prompts. It checks the start of a run in f32, which checks the arms."""
        self._restore()
        q, k, v = (x.float() for x in (self.q, self.k, self.v))
        state = self.state.to(torch.float32, copy=True)
        with running_on(self._runtime):
            out = self._by_head(prefill(q, k, v, self.a, self.b, state, cu_seqlens=self.edges, **self._parts))
        self._restore()
        start = torch.tensor([0, min(_ANCHOR_TOKENS, self.prompts.length)], device=self.edges.device)
        q, k, v, a, b = (x[: start[1]] for x in (q, k, v, self.a, self.b))
        parts = self._parts | {x: replace(y, z=y.z[: start[1]]) for x, y in self._parts.items() if x == "norm"}
        anchor = reference.prefill(q, k, v, a, b, self.initial[:1].double(), cu_seqlens=start, **parts)
        if (error := head_error(out[:1, :, : start[1]], anchor.transpose(0, 1)[None])) > prefill_limit(torch.float32):
            raise WrongResult(f"in f32, the output differs from the reference by {error:.1e}")
        return out, state

    def _restore(self) -> None:
        self.state.copy_(self.initial)
        self.out.fill_(torch.nan)
        if self.request.conv:
            self._parts["conv"].state.copy_(self._taps)

    def _by_head(self, out: Tensor) -> Tensor:
        return out.reshape(self.prompts.rows, self.prompts.length, *out.shape[1:]).transpose(1, 2)
