"""Finding a call's plan. This is most of what an eager call costs the host."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from deltawave.ops.plan import Plan
from deltawave.ops.views import ALIGNMENT
from deltawave.runtime.devices import forced_runtime

_MAX_PLANS = 4096
_address_of, _is_nested = Tensor.data_ptr, operator.attrgetter("is_nested")


class PlanCache:
    """A call whose options and layouts have been seen is checked no further."""

    def __init__(self) -> None:
        self._by_layouts: dict[Hashable, Plan] = {}
        self._latest: dict[Hashable, tuple[Callable[..., bool], Plan]] = {}

    def find(self, given: Sequence[Any], options: Sequence[Any], make: Callable[[], Plan]) -> tuple[Plan, list[int]]:
        """The call's plan, and the addresses of its tensors, less those given as None."""
        tensors = [tensor for tensor in given if tensor is not None]
        try:
            addresses = list(map(_address_of, tensors))
            if any(map(_is_nested, tensors)):  # The guard would abort the process.
                raise TypeError("a nested tensor")
            offsets = [x % ALIGNMENT for x in addresses] if math.gcd(ALIGNMENT, *addresses) < ALIGNMENT else ()
            outline = (forced_runtime.get(), tensors[0].shape, *map(type, given), *offsets, *options)
            latest = self._latest.get(outline)
        except (IndexError, RuntimeError, TypeError) as error:
            failure = error
        else:
            if latest is not None and latest[0](*tensors):
                return latest[1], addresses
            return self._find_by_layouts(outline, tensors, make), addresses
        make()  # Something is no tensor or no number, and planning says what.
        raise failure

    def clear(self) -> None:
        self._by_layouts.clear()
        self._latest.clear()

    def _find_by_layouts(self, outline: Hashable, tensors: list[Tensor], make: Callable[[], Plan]) -> Plan:
        key = outline, *((x.shape, x.stride(), x.dtype, x.device) for x in tensors)
        if (plan := self._by_layouts.get(key)) is None:
            if len(self._by_layouts) >= _MAX_PLANS:
                self.clear()
            plan = self._by_layouts[key] = make()
        if guard := _layout_guard(tensors):
            self._latest[outline] = guard, plan
        return plan


def _layout_guard(tensors: list[Tensor]) -> Callable[..., bool] | None:
    """Whether other tensors have these shapes, strides, types and devices: torch.compile's own check, in C++.

    It takes a sixth of the time that reading those attributes does. It is private, so we can do without it.
    """
    sizes: Any = [list(x.shape) for x in tensors]
    strides: Any = [list(x.stride()) for x in tensors]
    with contextlib.suppress(AttributeError, TypeError):
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        return guards.check
    return None
