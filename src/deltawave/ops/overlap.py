"""Whether a tensor that a kernel writes shares memory with itself or with another. Interleaved views are fine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from deltawave.ops.views import View

_ORIGIN = 1 << 62
_MAX_WORK = 100_000
_MAX_REMEMBERED = 4096


def refuse_self_overlap(view: View) -> None:
    # Two indices of one element first differ along some axis; shift both so that the lesser is 0 there.
    for axis, (size, stride) in enumerate(view.axes if view.span else ()):
        first = replace(view, shape=view.shape[axis + 1 :], strides=view.strides[axis + 1 :])
        others = replace(view, shape=(size - 1, *first.shape), strides=view.strides[axis:])
        if size > 1 and _share(first, others, stride * view.dtype.size):
            raise ValueError(f"{view.label} has elements that share memory, as `expand` gives; each needs its own")


def overlap_guard(views: Sequence[View], written: Collection[int]) -> Callable[[Sequence[int]], None]:
    """A check of a call's addresses: the views at the positions `written` must overlap no other."""
    others = {i: [(j, x.span) for j, x in enumerate(views) if (j not in written or j < i) and x.span] for i in written}
    spans = [(i, views[i].span, others[i]) for i in written if views[i].span]
    disjoint: set[tuple[int, int, int]] = set()

    def guard(addresses: Sequence[int]) -> None:
        for i, span, neighbours in spans:
            start = addresses[i]
            end = start + span
            for j, other_span in neighbours:
                if addresses[j] < end and addresses[j] + other_span > start:
                    look_closer(i, j, addresses[j] - start)

    def look_closer(i: int, j: int, distance: int) -> None:
        if (i, j, distance) in disjoint:
            return
        if _share(views[i], views[j], distance):
            raise ValueError(f"{views[i].label} overlaps {views[j].label}; it is written, so it needs its own memory")
        if len(disjoint) < _MAX_REMEMBERED:
            disjoint.add((i, j, distance))

    return guard


def _share(first: View, second: View, distance: int) -> bool:
    try:
        return np.shares_memory(_stand_in(first, 0), _stand_in(second, distance), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return False  # Only an overlap that is proved is refused.


def _stand_in(view: View, offset: int) -> Any:
    """An array with the view's layout. Its memory does not exist, and NumPy's solver never reads it."""
    size = view.dtype.size
    layout = {"shape": view.shape, "strides": tuple(stride * size for stride in view.strides), "typestr": f"<i{size}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (_ORIGIN + offset, True), "version": 3}))
