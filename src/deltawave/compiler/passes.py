"""The passes that run on every kernel before it is lowered or simulated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from deltawave.compiler.ir import PURE, Op, walk

_DROPPABLE = PURE | {"load", "get", "exchange", "mma", "ldmatrix", "ldmatrix_trans", "ds_read_tr"}
_ORDERING = {"barrier", "cluster_barrier", "handover", "wave_barrier", "mbarrier_wait"}


def remove_dead(ops: list[Op], used: set[Op] | None = None) -> list[Op]:
    """Drop what no store depends on, so that a kernel may compute a value before it knows that it needs it."""
    used = set() if used is None else used
    kept = []
    for op in reversed(ops):
        if op.code in _DROPPABLE and op not in used:
            continue
        op.body = remove_dead(op.body, used)
        used.update(op.args)
        kept.append(op)
    return kept[::-1]


def sink_into_branches(ops: list[Op]) -> list[Op]:
    """Move arithmetic into the `when` that alone uses it: its loads stay outside, and idle waves skip the rest."""
    needed_in: dict[Op, set[Op | None]] = defaultdict(set)  # None is this list itself.
    kept: list[Op] = []
    for op in reversed(ops):
        op.body = op.body and sink_into_branches(op.body)
        home = next(iter(needed_in[op])) if op.code in PURE and len(needed_in[op]) == 1 else None
        (kept if home is None else home.body).insert(0, op)
        for arg in op.args:
            needed_in[arg].add(home)
        for arg in (arg for inner in walk(op.body) for arg in inner.args):
            needed_in[arg].add(op if op.code == "when" else None)
    return kept


def hoist_loads(ops: list[Op], *, nested: bool = False) -> list[Op]:
    """Issue global loads before the arithmetic around them, those that wait for no other load first.

    A GPU hides latency only behind loads that are already in flight, and back ends will not move a load above a
    barrier or a branch. Doing it here lets a kernel load each value where its formula needs it.
    A fence follows each round of loads, or the back end would sink them again to save registers.
    """
    for op in ops:
        op.body = op.body and hoist_loads(op.body, nested=True)
    return [op for stretch in _stretches(ops, nested) for op in _loads_first(stretch)]


def _stretches(ops: list[Op], nested: bool) -> Iterator[list[Op]]:
    """Split after each operation that a later global load must not overtake."""
    stretch: list[Op] = []
    stored = nested  # In a loop, the iteration before may have stored.
    for op in ops:
        stretch.append(op)
        if op.code in PURE:
            continue
        stores = any(inner.code == "store" and inner.attr.buffer.space == "global" for inner in walk([op]))
        orders = any(inner.code in _ORDERING for inner in walk([op]))
        stored |= stores
        if stores or (stored and orders) or op.code == "pdl_wait":
            yield stretch
            stretch = []
    yield stretch


def _loads_first(stretch: list[Op]) -> list[Op]:
    inside = set(stretch)
    waits: dict[Op, int] = {}  # For each movable operation, how many loads in a row it waits for.
    for op in stretch:
        args = [arg for arg in op.args if arg in inside]
        if (op.code in PURE or _is_global_load(op)) and all(arg in waits for arg in args):
            waits[op] = max((waits[arg] + _is_global_load(arg) for arg in args), default=0)
    early: set[Op] = set()
    for op in reversed(stretch):
        if op in waits and (op in early or _is_global_load(op)):
            early.update(waits.keys() & {op, *op.args})
    first = []
    for level in sorted({waits[op] for op in early}):
        first += [*(op for op in stretch if op in early and waits[op] == level), Op("schedule_fence")]
    return first + [op for op in stretch if op not in early]


def _is_global_load(op: Op) -> bool:
    return op.code == "load" and op.attr.buffer.space == "global"
