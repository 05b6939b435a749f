"""Whether a tensor that a kernel writes shares memory with itself or with another. Interleaved views are fine."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from deltawave.ops.views import View

_ORIGIN = 1 << 62
_MAX_WORK = 100_000


def refuse_overlap(views: Sequence[View], written: Sequence[View]) -> None:
    for view in (view for view in written if view.span):
        _refuse_self_overlap(view)
        for other in views:
            if other is not view and view.address and other.address and overlaps(view, other):
                raise ValueError(f"{view.label} overlaps {other.label}; it is written, so it needs its own memory")


def overlaps(first: View, second: View) -> bool:
    return _share(first, second, second.address - first.address)


def shared_slots(first: View, slots: Sequence[int], second: View, others: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The pairs of these slots of two pools that share memory. Either pool may be any view of the other."""
    one, other = (replace(pool, shape=pool.shape[1:], strides=pool.strides[1:]) for pool in (first, second))
    step, other_step = (pool.strides[0] * pool.dtype.size for pool in (first, second))
    near = range(1 - other.span, one.span)
    for slot, other_slot in itertools.product(slots, others):
        distance = second.address + other_slot * other_step - first.address - slot * step
        if distance in near and _share(one, other, distance):
            yield slot, other_slot


def _refuse_self_overlap(view: View) -> None:
    # Two indices of one element first differ along some axis; shift both so that the lesser is 0 there.
    for axis, (size, stride) in enumerate(view.axes):
        first = replace(view, shape=view.shape[axis + 1 :], strides=view.strides[axis + 1 :])
        others = replace(view, shape=(size - 1, *first.shape), strides=view.strides[axis:])
        if size > 1 and _share(first, others, stride * view.dtype.size):
            raise ValueError(f"{view.label} has elements that share memory, as `expand` gives; each needs its own")


def _share(first: View, second: View, distance: int) -> bool:
    if not -second.span < distance < first.span:
        return False
    try:
        return np.shares_memory(_stand_in(first, 0), _stand_in(second, distance), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return False  # Only an overlap that is proved is refused.


def _stand_in(view: View, offset: int) -> Any:
    """An array with the view's layout. Its memory does not exist, and NumPy's solver never reads it."""
    size = view.dtype.size
    layout = {"shape": view.shape, "strides": tuple(stride * size for stride in view.strides), "typestr": f"<i{size}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (_ORIGIN + offset, True), "version": 3}))
