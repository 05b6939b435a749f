"""How fast the prompts' states decay. It decides the time of any kernel that cuts a row where its past has faded."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from deltawave.ops.parts import Gate
from deltawave.tuning.shapes import Shape

FLOOR = -5.0
"""The least log decay that the KDA kernels of cuDNN and FlashKDA take, and FLA's faster one."""

_EXPONENTS = {"mixed": (-3.0, 0.0), "slow": (-2.9, -2.9), "fast": (0.0, 0.0)}


def rates(decays: str, uniform: Tensor) -> Tensor:
    """A factor for each head or channel, from a draw between 0 and 1. Its mean log decay is -0.8 times that."""
    low, high = _EXPONENTS[decays]
    return torch.pow(10.0, low + (high - low) * uniform)


def log_decays(rates: Tensor, a: Tensor) -> Tensor:
    """From normal `a`. They stay strictly between the floor and zero, so that each has a logit."""
    return (rates * functional.logsigmoid(a.float())).clamp(0.998 * FLOOR, -1e-7)


def gate(shape: Shape, rates: Tensor, a_log: Tensor) -> Gate:
    """The gate that turns normal `a` into log decays with the same medians."""
    medians, gain = math.log(2) * rates, a_log.exp().view(-1, *[1] * (rates.ndim - 1))
    bound = shape.lower_bound
    bias = (medians / gain).expm1().log() if bound is None else (medians / -bound).logit() / gain
    return Gate(a_log, bias, bound, shape.beta_scale)
