"""`torch.ops.deltawave`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

_Kernel: TypeAlias = Callable[..., Any]
_library = torch.library.Library("deltawave", "FRAGMENT")


def register(name: str, schema: str, kernel: _Kernel, fake: _Kernel, autograd: _Kernel | None = None) -> Any:
    """Unlike one of `torch.library.custom_op`, the operator does not import the compiler at its first call."""
    _library.define(name + schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    if autograd:
        _library.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(f"deltawave::{name}", fake, lib=_library)
    return getattr(torch.ops.deltawave, name).default
