"""All that a kernel is specialised on, its configuration aside. No size of a batch, a row or a pool is among it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

from deltawave.compiler.ir import F32, DType
from deltawave.compiler.tensor import Operand
from deltawave.kernels.formula import ROWS, TOKENS, Count, Formula
from deltawave.kernels.layer.pools import Pool
from deltawave.kernels.layer.request import Layout, Request
from deltawave.kernels.operands import View
from deltawave.kernels.plan import Scalars, Scratch

Tokens: TypeAlias = Literal["one", "uniform", "ragged"]
"""In a row: one, a run-time count, or as `cu_seqlens` says."""
Writes: TypeAlias = Literal["mild", "strong", "unknown"]

MAX_ROW_HEADS = 1 << 25
"""Rows times value heads, so that a grid of any tile fits in 31 bits."""
MAX_STRENGTH = 1.25
"""Up to this beta |k|^2, the recurrence does not amplify the rounding of single bf16 operands. Near 2 it does."""
_NO_STATE = Operand(F32, (None, None, None, 1), aligned=True)


@dataclass(frozen=True)
class Signature:
    operands: tuple[tuple[str, Operand], ...]
    """The tensors that are present, in the order of the kernel's arguments."""
    tokens: Tokens
    conv_width: int
    aliases: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)
    """Names that stand for other operands, so that a kernel can work between two passes of a call."""
    pool: Pool = field(default=Pool(), kw_only=True)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def type_of(self, name: str) -> DType:
        return self._by_name[name].dtype

    @functools.cached_property
    def _by_name(self) -> dict[str, Operand]:
        return dict(self.operands)

    def wired(self, aliases: Mapping[str, str]) -> Self:
        return replace(self, aliases=tuple(aliases.items()))

    @property
    def general(self) -> Self:
        """With nothing assumed of the inputs' strides or alignment."""
        loose = ((name, Operand(x.dtype, (None,) * len(x.strides)) if x.compact else x) for name, x in self.operands)
        return replace(self, operands=tuple(loose))

    @property
    def several(self) -> Self:
        return replace(self, tokens="uniform") if self.tokens == "one" else self

    @property
    def single(self) -> Self:
        return replace(self, tokens="one")

    @property
    def has_snapshots(self) -> bool:
        return "snapshot_indices" in self or "snapshot_state" in self

    def for_any_length(self, workspace: Mapping[str, Scratch]) -> Self:
        """Offsets have 64 bits, so that no length calls for another kernel."""
        operands = [(name, replace(x, compact=False)) for name, x in self.operands]
        return replace(self.several, operands=(*operands, *((name, x.operand) for name, x in workspace.items())))

    @property
    def grid_rows(self) -> Formula:
        """With `cu_seqlens`, two idle rows are added, to zero the tokens before the first row and after the last."""
        return ROWS + 2 if self.tokens == "ragged" else ROWS

    @property
    def all_tokens(self) -> Formula:
        return TOKENS if self.tokens == "ragged" else ROWS * TOKENS

    def stretches(self, size: Count) -> Formula:
        """How many stretches of `size` tokens cover the rows. Each row has at least one, and some are empty."""
        return TOKENS // size + self.grid_rows if self.tokens == "ragged" else ROWS * (TOKENS // size + 1)


@dataclass(frozen=True)
class LayerSignature(Signature):
    request: Request
    gate: Literal["ready", "softplus", "bounded"] = "ready"
    raw_beta: bool = False
    l2norm: bool = False
    writes: Writes = "unknown"
    """Whether the gate and the l2norm keep beta |k|^2 from 0 to `MAX_STRENGTH`, or let it leave that."""
    activation: str = "silu"
    depth: int = 0
    """Of the journal, if there is one."""

    @property
    def recurrence(self) -> LayerSignature:
        return replace(self, request=self.request.recurrence)

    def by_token(self, like: str, dtype: DType, members: int = 0) -> Scratch:
        """Workspace of the shape of q, k or v. Those of q and k may have several `members` to a key head."""
        request, members = self.request, self.request.group if like == "v" else members
        shape = (*[members] * bool(members), request.value_dim if like == "v" else request.key_dim)
        return Scratch(dtype, self.all_tokens, (request.key_heads, *shape), 0 if self.tokens == "ragged" else TOKENS)


def describe_layer(
    views: Mapping[str, View], sizes: Mapping[str, int], options: Mapping[str, Any], *, pool: Pool, on_gpu: bool
) -> tuple[LayerSignature, Scalars]:
    """The signature for dense inputs, and the scalars that come of the options. An option that is None is unset."""
    given = {name: value for name, value in options.items() if value is not None}
    operands = {name: view.operand(sizes) for name, view in views.items()}
    state, has_gate = operands.get("source") or operands.get("state", _NO_STATE), "A_log" in views
    heads = sizes["Hk"], sizes["Hv"], sizes["DK"], sizes["DV"]
    request = Request(
        "kda" if sizes["D"] > 1 else "gdn", *heads, state.dtype, _layout(state, on_gpu), "taps" in views, "z" in views
    )
    raw_beta, l2norm = given.get("sigmoid", has_gate), given.get("l2norm", False)
    beta_scale = given.get("sigmoid_scale", given.get("beta_scale", 1.0))
    signature = LayerSignature(
        tuple(operands.items()),
        "ragged" if "cu_seqlens" in views else "one" if sizes.get("tokens", 1) == 1 else "uniform",
        sizes.get("W", 0),
        request,
        "ready" if not has_gate else "bounded" if "lower_bound" in given else "softplus",
        raw_beta,
        l2norm,
        "unknown" if not (raw_beta and l2norm) else "mild" if 0 <= beta_scale <= MAX_STRENGTH else "strong",
        given.get("activation", "silu"),
        sizes.get("depth", 0),
        pool=pool,
    )
    scalars = {"scale": request.key_dim**-0.5, "beta_scale": float(beta_scale)}
    scalars |= {name: float(given[name]) for name in ("scale", "lower_bound", "eps") if name in given}
    return signature, scalars | {"null_slot": int(given.get("null_slot", -1))}


def _layout(state: Operand, needs_alignment: bool) -> Layout:
    if needs_alignment and not state.aligned:
        return "strided"
    return "dk" if state.strides[3] == 1 else "dv" if state.strides[2] == 1 else "strided"
