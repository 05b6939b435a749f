"""`deltawave.Journal`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, TypeAlias, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from deltawave.compiler.ir import F32
from deltawave.dispatch.journal import choose_journal
from deltawave.kernels.journal.cursors import reset_kernel, rollback_kernel
from deltawave.kernels.journal.launches import journal_launch
from deltawave.kernels.journal.records import MAX_DEPTH
from deltawave.kernels.request import Kind, LayerSignature, Request, check_head_size
from deltawave.ops import checks
from deltawave.ops.checks import FLOATS, INTEGERS, Checker
from deltawave.ops.indices import IndexRules
from deltawave.ops.layer import MAX_ROW_HEADS, layout_of
from deltawave.ops.operators import define
from deltawave.ops.overlap import refuse_overlap
from deltawave.ops.plan import Arrangement, Plan
from deltawave.ops.plan_cache import PlanCache
from deltawave.ops.records import Records
from deltawave.runtime.devices import runtime_for

_Job: TypeAlias = Literal["rollback", "flush", "reset"]

plans = PlanCache[Plan](written=2)


class Journal:
    """Each slot's last few tokens, so that `decode(..., journal=)` reads the state but seldom writes it.

    While a slot has tokens pending, its state and taps in the pools are out of date. **Flush or reset a slot before
    anything else reads or writes it.** `validate=True` catches a `decode`, `prefill` or `conv_step` that would.

    Args:
        state: the layer's pool, `[slots, Hv, DV, DK]`.
        key_heads: Hk.
        kind: "gdn" or "kda".
        conv_state: the pool of taps, `[slots, C, W - 1]`, if the calls have a conv.
        depth: the most tokens that a slot keeps pending, and that a row of one call may have; up to 64.
        null_slot: the index that marks an idle row, here and in `decode`, besides the negative ones.
        key_dtype: the type in which keys are kept. Without a conv it may be that of the calls' `k`, which saves
            memory and time, and rounds nothing.

    Example:
        >>> import torch, deltawave as dw
        >>> state, slots = torch.zeros(8, 4, 64, 64), torch.tensor([5, 2])
        >>> journal = dw.Journal(state, key_heads=2)
        >>> q, k, v = torch.randn(2, 4, 2, 64), torch.randn(2, 4, 2, 64), torch.randn(2, 4, 4, 64)
        >>> g, beta = -torch.rand(2, 4, 4), torch.rand(2, 4, 4)
        >>> out = dw.decode(q, k, v, g, beta, state, read_indices=slots, journal=journal)
        >>> journal.rollback(slots, torch.tensor([1, 3]))  # the drafts that were rejected
        >>> journal.pending()[slots].tolist()
        [3, 1]
        >>> journal.flush()  # the pool is now up to date
    """

    def __init__(
        self,
        state: Tensor,
        *,
        key_heads: int,
        kind: str = "gdn",
        conv_state: Tensor | None = None,
        depth: int = 16,
        null_slot: int | None = None,
        key_dtype: torch.dtype = torch.float32,
    ) -> None:
        check = Checker("state", state)
        target, pools = runtime_for(check.device).target, [check.view("state", state, ["slots", "Hv", "DV", "DK"])]
        slots, heads, value_dim, key_dim = pools[0].shape
        checks.instance("kind", kind, str, optional=False)
        if kind not in ("gdn", "kda"):
            raise ValueError(f"kind is {kind[:40]!r}; it needs to be 'gdn' or 'kda'")
        key_heads, depth = checks.integer("key_heads", key_heads), checks.integer("depth", depth)
        if min(key_heads, heads) < 1 or heads % key_heads:
            raise ValueError(f"key_heads is {key_heads}; it needs to divide the state's {heads} heads")
        if not 1 <= depth <= MAX_DEPTH:
            raise ValueError(f"depth is {depth}; it needs to be from 1 to {MAX_DEPTH}")
        null_slot = None if null_slot is None else checks.integer("null_slot", null_slot)
        for size in (key_dim, value_dim):
            check_head_size("state", size)
        layout, has_conv = layout_of(pools[0], target.is_gpu), conv_state is not None
        request = Request(cast(Kind, kind), key_heads, heads, key_dim, value_dim, pools[0].dtype, layout, has_conv)
        if has_conv:
            pools.append(check.view("conv_state", conv_state, *([slots, request.channels, n] for n in (1, 2, 3))))
        refuse_overlap(pools, pools)
        _check_key_dtype(key_dtype, has_conv)
        if target.is_gpu:  # This refuses a depth that cannot fit.
            choose_journal(request, target, depth, F32, several=False)
        self._records = Records.allocate(request, depth, key_dtype, null_slot, state, conv_state)

    @property
    def depth(self) -> int:
        return self._records.depth

    @property
    def nbytes(self) -> int:
        """The memory that it takes, beside the pools."""
        return sum(x.nbytes for x in self._records.tensors.values())

    def pending(self) -> Tensor:
        """`[slots]`, on the device: how many tokens each slot's state in the pool is behind."""
        return self._records.pending.clone()

    def rollback(self, indices: Tensor, counts: Tensor, *, validate: bool = False) -> None:
        """Take back the last `counts[i]` tokens of slot `indices[i]`, all of which its last call must have given it.

        A count out of range raises on the CPU, or with `validate`. On a GPU that slot's sequence turns to NaN.
        """
        checks.instance("indices", indices, Tensor, optional=False)
        checks.instance("counts", counts, Tensor, optional=False)
        self._run("rollback", indices, counts, validate)

    def flush(self, indices: Tensor | None = None, *, validate: bool = False) -> None:
        """Bring these slots' state and taps up to date, or all slots'. Their tokens can no longer be taken back."""
        self._run("flush", indices, None, validate)

    def reset(self, indices: Tensor, *, validate: bool = False) -> None:
        """Forget these slots' pending tokens, and leave the pools as they are."""
        checks.instance("indices", indices, Tensor, optional=False)
        self._run("reset", indices, None, validate)

    def _run(self, job: _Job, indices: Tensor | None, counts: Tensor | None, validate: bool) -> None:
        checks.instance("validate", validate, bool, optional=False)
        records = self._records
        if not is_compiling():
            return _launch(job, records, indices, counts, validate)
        pools = {"state": records.state, "taps": records.taps, "records": list(records.tensors.values())}
        return _operator(
            **pools, null_slot=records.null_slot, job=job, indices=indices, counts=counts, validate=validate
        )


def _check_key_dtype(key_dtype: torch.dtype, has_conv: bool) -> None:
    checks.instance("key_dtype", key_dtype, torch.dtype, optional=False)
    if key_dtype not in FLOATS:
        raise TypeError(f"key_dtype is {key_dtype}; it needs to be {' or '.join(map(str, FLOATS))}")
    if has_conv and key_dtype is not torch.float32:
        raise ValueError(
            f"key_dtype is {key_dtype}; with conv_state it needs to be torch.float32, as a conv's keys are"
        )


def _launch(job: _Job, records: Records, indices: Tensor | None, counts: Tensor | None, validate: bool) -> None:
    tensors = [records.state, records.taps, indices, counts, *records.tensors.values()]
    plan, addresses = plans.find(tensors, (job, records.null_slot), lambda: _plan(job, records, indices, counts))
    if indices is not None and (validate or plan.reads_indices):
        rows = plan.rules.slots_of("indices", indices, distinct=job != "reset")
        if counts is not None:
            _check_counts(rows, counts.tolist(), records.revocable[list(rows.values())].tolist())
    plan.launch(addresses)


_operator = define(
    "update_journal",
    "Tensor(a!) state, Tensor(b!)? taps, Tensor(c!)[] records, SymInt? null_slot, "
    "str job, Tensor? indices, Tensor? counts, bool validate",
    lambda state, taps, records, null_slot, **rest: _launch(
        records=Records.of(state, taps, records, null_slot), **rest
    ),
)


def _check_counts(rows: dict[int, int], counts: list[int], limits: list[int]) -> None:
    for (row, slot), limit in zip(rows.items(), limits, strict=True):
        if not 0 <= counts[row] <= limit:
            raise ValueError(
                f"counts[{row}] is {counts[row]}; it needs to be from 0 to {limit}, "
                f"the tokens of slot {slot}'s last call that are neither flushed nor taken back"
            )


def _plan(job: _Job, records: Records, indices: Any, counts: Any) -> Plan:
    check, request = Checker("the journal", records.state), records.request
    runtime, heads = runtime_for(check.device), [request.value_heads, request.value_dim, request.key_dim]
    views = {"state": check.view("state", records.state, ["slots", *heads])}
    rows = slots = views["state"].shape[0]
    if records.taps is not None:
        views["taps"] = check.view("conv_state", records.taps, [slots, request.channels, "W - 1"])
    if indices is not None:
        views["read_indices"] = check.view("indices", indices, ["B"], types=INTEGERS)
        rows = views["read_indices"].shape[0]
    if rows * request.value_heads > MAX_ROW_HEADS:
        raise ValueError(f"indices has {rows} rows of {request.value_heads} heads; the limit is 2^25 in all")
    if counts is not None:
        views["counts"] = check.view("counts", counts, [rows], types=INTEGERS)
    rules = IndexRules(rows, slots, -1 if records.null_slot is None else records.null_slot)
    scalars = {"slots": slots, "null_slot": rules.null_slot}
    call = Arrangement(
        runtime, views | records.views(check, slots), frozenset(), scalars, rules, (), records.state.dtype
    )

    target, width = runtime.target, views["taps"].shape[2] + 1 if request.conv else 0
    request = replace(request, state=views["state"].dtype, layout=layout_of(views["state"], target.is_gpu))
    signature = LayerSignature(
        call.operands(dense=False), "one", width, request, "ready", False, "silu", depth=records.depth
    )
    if job != "flush":
        return Plan(call, [((rollback_kernel if job == "rollback" else reset_kernel)(signature, target), rows)])
    spec = choose_journal(request, target, records.depth, F32, several=False)[-1] if target.is_gpu else None
    kernel, per_row = journal_launch("flush", signature, spec, target)
    return Plan(call, [(kernel, per_row * rows)])
