"""The gates' narrow projections, for one token of one row in a compiled step.

A BLAS library takes longer over each than deltawave takes over the rest of the layer. Written as sums, they become
one small kernel of the compiler's.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deltawave.integrations.transformers import stock

_MOST_OUTPUTS = 128


def project(module: Any, x: Tensor) -> Tensor:
    """`module(x)`. The compiler specialises on sizes of 1 anyway, so the choice costs no recompilation."""
    if not (torch.compiler.is_compiling() and x.shape[:2] == (1, 1) and stock.is_plain_linear(module)):
        return module(x)
    weight = module.weight
    is_usual = stock.is_plain(x) and x.dtype == weight.dtype and not torch.is_autocast_enabled(x.device.type)
    if not is_usual or len(weight) > _MOST_OUTPUTS or module.bias is not None:
        return module(x)
    return (x[..., None, :].float() * weight.float()).sum(-1).to(x.dtype)
