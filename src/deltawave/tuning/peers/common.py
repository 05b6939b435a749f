"""What the peers' adapters share."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from torch import Tensor

from deltawave.tuning.accuracy import TOLERANCE
from deltawave.tuning.workloads.base import Arm


class Unavailable(Exception):
    """The peer is not installed, or has no kernel for the shape."""


def load(module: str, name: str) -> Any:
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise Unavailable("not installed")
    return getattr(importlib.import_module(module), name)


def require(condition: bool, reason: str = "no kernel for this shape") -> None:
    if not condition:
        raise Unavailable(reason)


def with_new_state(call: Callable[[], Any]) -> Arm:
    """Of a peer that returns its output and a new state."""
    latest: list[Tensor] = []

    def run(number: int) -> Tensor:
        latest[:] = call()
        return latest[0]

    return Arm(run, lambda: latest[1], TOLERANCE)
