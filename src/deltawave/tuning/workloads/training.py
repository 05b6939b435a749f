"""A forward and a backward pass over prefill's prompts, and the right gradients for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from deltawave import reference
from deltawave.ops.gated_delta_rule import gated_delta_rule
from deltawave.tuning.accuracy import prefill_limit
from deltawave.tuning.shapes import Shape
from deltawave.tuning.workloads.base import Arm, WrongResult
from deltawave.tuning.workloads.prompts import Prompts

Leaves: TypeAlias = Mapping[str, Tensor]
Forward: TypeAlias = Callable[[Leaves], Tensor]

_ANCHOR_TOKENS = 20  # The reference keeps several states in float64 for each.
_WEIGHTS = {"gate": ("A_log", "dt_bias"), "conv": ("weight",), "norm": ("weight",)}


class Training(Prompts):
    """Rows start from zero, and only the output has a gradient. Each arm gives it, and the gradients, by name."""

    count, method, reports_memory = 1, "bf16 inputs; forward and backward", True

    @staticmethod
    def needed_bytes(shape: Shape) -> int:
        return 3 * Prompts.needed_bytes(shape) // 2

    @classmethod
    def label(cls, shape: Shape) -> str:
        return f"{shape.case} {shape.heads} training {shape.prompts}"

    def ours(self, config: str | None = None, **changes: Any) -> Arm:
        return Arm(lambda _: self.step(functools.partial(self._forward, gated_delta_rule, self.edges), self.leaves))

    @functools.cached_property
    def leaves(self) -> dict[str, Tensor]:
        """All that gets a gradient."""
        parts = self.parts
        weights = {f"{part}.{x}": getattr(parts[part], x) for part in _WEIGHTS if part in parts for x in _WEIGHTS[part]}
        return (
            {name: getattr(self, name) for name in "qkvab"}
            | ({"z": parts["norm"].z} if "norm" in parts else {})
            | weights
        )

    @torch.enable_grad()
    def step(self, forward: Forward, given: Leaves) -> dict[str, Tensor]:
        leaves = {name: x.detach().requires_grad_() for name, x in given.items()}
        out = forward(leaves).reshape(given["v"].shape)
        gradients = torch.autograd.grad(out, list(leaves.values()), self._d_out[: len(out)].to(out.dtype))
        return {"output": out.detach()} | {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}

    def check(self, arm: Arm) -> float:
        got, expected = arm.call(0), self._expected
        if arm.tolerance is None:
            return _worst(got, expected, prefill_limit(self.v.dtype))
        # The peers' gradients of g cancel in 16 bits, and those of the gate's weights sum that error over all tokens.
        sums = {name: x for name, x in expected.items() if "gate." in name}
        others = {name: x for name, x in expected.items() if name not in sums}
        return max(_worst(got, others, arm.tolerance), _worst(got, sums, 10 * arm.tolerance))

    @functools.cached_property
    def _d_out(self) -> Tensor:
        return self._random(*self.v.shape)

    @functools.cached_property
    def _expected(self) -> dict[str, Tensor]:
        """As for prefill: the reference checks a few tokens in f32, and a run in f32 checks the arms."""

        def run(function: Callable[..., Sequence[Tensor]], edges: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
            given = {name: (x if "." in name else x[: edges[-1]]).to(dtype) for name, x in self.leaves.items()}
            return self.step(functools.partial(self._forward, function, edges), given)

        start = self.edges[:2].clamp(max=_ANCHOR_TOKENS)
        anchor = run(reference.gated_delta_rule, start, torch.float64)
        _worst(run(gated_delta_rule, start, torch.float32), anchor, prefill_limit(torch.float32))
        return run(gated_delta_rule, self.edges, torch.float32)

    def _forward(self, function: Callable[..., Sequence[Tensor]], edges: Tensor, x: Leaves) -> Tensor:
        parts = dict(self.parts)
        others: dict[str, dict[str, Any]] = {"conv": {"state": None}, "norm": {"z": x.get("z")}}
        for part in _WEIGHTS.keys() & parts.keys():
            parts[part] = replace(parts[part], **{y: x[f"{part}.{y}"] for y in _WEIGHTS[part]}, **others.get(part, {}))
        return function(*(x[name] for name in "qkvab"), cu_seqlens=edges, **parts)[0]


def _worst(results: Mapping[str, Tensor], expected: Mapping[str, Tensor], most: float) -> float:
    worst = 0.0
    for name, want in expected.items():
        got = results[name].to(want.dtype)
        if got.dim() > want.dim():  # A key head was repeated for each of its value heads.
            got = got.sum(2)
        difference = (got - want).norm().item()
        error = difference and difference / (want.norm().item() or math.nan)
        if not error <= most:
            raise WrongResult(f"the {name} differs from the reference by {error:.1e}")
        worst = max(worst, error)
    return worst
