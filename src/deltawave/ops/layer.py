"""Checking a layer's arguments, and giving its tensors the axes that the kernels use."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, cast

from torch import Tensor

from deltawave.kernels.request import Activation, Convention, GateForm, LayerSignature, Layout, Request
from deltawave.ops import checks
from deltawave.ops.checks import BOOLS, INTEGERS, Checker, Shape
from deltawave.ops.indices import IndexRules
from deltawave.ops.parts import Conv, Gate, Norm, Snapshots
from deltawave.ops.plan import Arrangement, Plan, new_output_view
from deltawave.ops.records import Records, refuse_pending
from deltawave.ops.views import View, pool_operand
from deltawave.runtime.devices import runtime_for

MAX_ROW_HEADS = 1 << 25
"""Rows times value heads, so that a grid of any tile fits in 31 bits."""
MAX_TOKENS = (1 << 31) - 1
_POOLS = ("state", "next_state", "taps", "snapshot_state", "snapshot_taps")
WRITTEN = 1 + len(_POOLS)
"""How many of a call's tensors its kernels may write: `out`, and then the pools."""
_OWN = Convention()


class LayerCall(NamedTuple):
    """The arguments as the user gave them, so of any type until `arrange` has seen them."""

    q: Any
    k: Any
    v: Any
    a: Any
    b: Any
    state: Any
    gate: Any = None
    conv: Any = None
    norm: Any = None
    read_indices: Any = None
    write_indices: Any = None
    null_slot: Any = None
    cu_seqlens: Any = None
    scale: Any = None
    l2norm: Any = True
    out: Any = None
    has_initial_state: Any = None
    snapshots: Any = None
    journal: Records | None = None
    source: Any = None
    """Another pool for the rows to start from, which leaves `state` to be written alone."""
    accepted: Any = None
    convention: Convention = _OWN
    beta_scale: float = 1.0
    """Of a raw beta without a gate."""

    def key(self) -> tuple[list[Any], tuple[Any, ...]]:
        """Its tensors, in the order of `arrange` and the `WRITTEN` first, and all else that a plan depends on."""
        gate, conv, norm, snapshots, journal = self.gate, self.conv, self.norm, self.snapshots, self.journal
        tensors = [self.out, self.source, self.state, None, None, None, self.q, self.k, self.v, self.a, self.b]
        tensors += self.read_indices, self.write_indices, self.cu_seqlens
        options: tuple[Any, ...] = self.null_slot, self.scale, self.l2norm, self.convention, self.beta_scale
        options += type(gate), type(conv), type(norm), type(snapshots), type(journal)
        if isinstance(gate, Gate):
            tensors += gate.A_log, gate.dt_bias
            options += gate.lower_bound, gate.beta_scale
        if isinstance(conv, Conv):
            tensors[3] = conv.state
            tensors += conv.weight, conv.bias
        if isinstance(norm, Norm):
            tensors += norm.z, norm.weight
            options += norm.eps, norm.activation
        tensors += self.has_initial_state, self.accepted
        if isinstance(snapshots, Snapshots):
            if not self.snapshots_in_own_pools:
                tensors[4:6] = snapshots.state, snapshots.conv_state
            tensors += snapshots.indices, snapshots.positions
        if journal is not None:
            tensors += journal.tensors.values()
            options += (journal.null_slot,)
        return tensors, options

    def run(self, plan: Plan, addresses: list[int], validate: bool) -> Tensor:
        indices = self.read_indices, self.write_indices, self.cu_seqlens
        if validate:
            pools = {"state": self.state, "conv.state": self.conv and self.conv.state}
            refuse_pending(plan.rules, pools, indices[0], indices[1], self.snapshots, own=self.journal)
        listed = (
            ()
            if self.snapshots is None or self.convention != _OWN
            else (self.snapshots.indices, self.snapshots.positions)
        )
        return plan.run(addresses, self.out, (*indices, *listed), validate)

    @property
    def snapshots_in_own_pools(self) -> bool:
        """Naming the call's own pools is like naming none."""
        return self.snapshots.state is self.state and self.snapshots.conv_state is getattr(self.conv, "state", None)

    def check_parts(self) -> None:
        for label, kind in (("gate", Gate), ("conv", Conv), ("norm", Norm), ("snapshots", Snapshots)):
            checks.instance(label, getattr(self, label), kind)

    def arrange(self) -> tuple[Arrangement, LayerSignature]:
        """The checked call, and its signature for dense inputs."""
        self.check_parts()
        checks.instance("l2norm", self.l2norm, bool, optional=False)
        check = Checker("q", self.q)
        runtime = runtime_for(check.device)
        axes = _Axes(check, self)
        request = axes.request

        views = {name: axes.of_key_heads(name, getattr(self, name)) for name in ("q", "k")}
        views["v"] = axes.of_value_heads("v", self.v, request.value_dim)
        views["a"] = axes.of_decays(self.a)
        views["b"] = axes.of_value_heads("b", self.b)
        views["state"] = state = check.view("state", self.state, axes.state_shape)
        if self.source is not None:
            views |= {"next_state": state, "state": check.view("initial_state", self.source, state.shape)}
        index_views, scalars = check.indices(self.read_indices, self.write_indices, self.null_slot, axes.rows, state)
        views |= index_views | ({} if axes.edges is None else {"cu_seqlens": axes.edges})
        scale = request.key_dim**-0.5 if self.scale is None else checks.number("scale", self.scale)
        scalars |= {"scale": scale, "rows": axes.rows, "tokens": axes.tokens}
        if self.gate is not None:
            views |= self._gate_views(check, request)
            scalars |= self._gate_scalars()
        if self.convention.raw_beta:
            scalars["beta_scale"] = self.beta_scale
        if self.conv is not None:
            views |= check.conv(self.conv, state.shape[0], request.channels)
        if self.norm is not None:
            views["z"] = axes.of_value_heads("norm.z", self.norm.z, request.value_dim)
            views["norm_weight"] = check.view("norm.weight", self.norm.weight, [request.value_dim])
            scalars |= self._norm_scalars()
        if self.has_initial_state is not None:
            flags = check.view("has_initial_state", self.has_initial_state, [axes.rows], types=BOOLS)
            views["has_initial_state"] = flags
        rules = IndexRules(axes.rows, state.shape[0], int(scalars["null_slot"]), axes.tokens)
        if self.accepted is not None:
            views["accepted"] = check.view("num_accepted_tokens", self.accepted, [axes.rows], types=INTEGERS)
        if self.snapshots is not None:
            views |= self._snapshot_views(check, axes.rows, state, views.get("taps"))
            scalars["snapshot_slots"] = slots = views.get("snapshot_state", state).shape[0]
            scalars["snapshots"] = views["snapshot_indices"].shape[1] if "snapshot_indices" in views else 0
            rules = replace(rules, snapshot_slots=slots if "snapshot_state" in views else None)
        if self.journal is not None:
            self._check_journal(self.journal, axes)
            views |= self.journal.views(check, state.shape[0])
            rules = replace(rules, depth=self.journal.depth)
        scalars["search_steps"] = (axes.rows + 1).bit_length()
        out_shape = (*axes.leading, request.value_heads, request.value_dim)
        written: dict[str, View] = {name: views[name] for name in _POOLS if name in views}
        views = {"out": self._out_view(axes, views["v"], out_shape), **written, **views}

        vectors = frozenset({"q", "k", "v", "z", "out"} | ({"a"} if request.kind == "kda" else set()))
        call = Arrangement(runtime, views, vectors, scalars, rules, out_shape, self.v.dtype)
        return call, self._signature(call, request)

    def _signature(self, call: Arrangement, request: Request) -> LayerSignature:
        state = call.views["state"]
        return LayerSignature(
            call.operands(dense=True),
            "one" if self.cu_seqlens is None else "ragged",
            call.conv_width,
            replace(request, state=state.dtype, layout=layout_of(state, call.runtime.target.is_gpu)),
            self._gate_form,
            self.l2norm,
            cast(Activation, "silu" if self.norm is None else self.norm.activation),
            depth=call.rules.depth or 0,
            convention=self.convention,
        )

    def _snapshot_views(self, check: Checker, rows: int, state: View, taps: View | None) -> dict[str, View]:
        given = self.snapshots
        if self.convention.snapshot_interval:
            return {"snapshot_state": check.view("snapshots.state", given.state, ["slots", *state.shape[1:]])}
        if self.snapshots_in_own_pools:
            given = replace(given, state=None, conv_state=None)
        return check.snapshots(given, rows, state, taps)

    def _check_journal(self, journal: Records, axes: _Axes) -> None:
        for name in ("write_indices", "snapshots"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} is given with a journal, which keeps each row in the slot that it reads")
        journal.refuse_other_layer(axes.request, self.k)
        if axes.edges is None and axes.tokens > journal.depth:
            raise ValueError(f"q has {axes.tokens} tokens per row; the limit is the journal's depth, {journal.depth}")
        if self.null_slot != journal.null_slot:
            raise ValueError(
                f"null_slot is {self.null_slot}; the journal's is {journal.null_slot}, and they need to agree"
            )

    @property
    def _gate_form(self) -> GateForm:
        return "ready" if self.gate is None else "softplus" if self.gate.lower_bound is None else "bounded"

    def _gate_views(self, check: Checker, request: Request) -> dict[str, View]:
        heads, channels = request.value_heads, request.key_dim if request.kind == "kda" else 1
        shapes = [[heads, channels], [heads * channels]] if request.kind == "kda" else [[heads]]
        rate, bias = (
            check.view("gate.A_log", self.gate.A_log, [heads]),
            check.view("gate.dt_bias", self.gate.dt_bias, *shapes),
        )
        return {"A_log": rate, "dt_bias": bias if len(bias.shape) == 2 else bias.unflatten(0, heads, channels)}

    def _gate_scalars(self) -> dict[str, float]:
        scalars = {"beta_scale": checks.number("gate.beta_scale", self.gate.beta_scale)}
        if self.gate.lower_bound is not None:
            scalars["lower_bound"] = checks.number("gate.lower_bound", self.gate.lower_bound)
            if scalars["lower_bound"] > 0:
                raise ValueError(f"gate.lower_bound is {self.gate.lower_bound}; a log decay needs to be at most 0")
        return scalars

    def _norm_scalars(self) -> dict[str, float]:
        checks.instance("norm.activation", self.norm.activation, str, optional=False)
        if self.norm.activation not in ("silu", "sigmoid"):
            raise ValueError(f"norm.activation is {self.norm.activation!r}; it needs to be 'silu' or 'sigmoid'")
        if (eps := checks.number("norm.eps", self.norm.eps)) < 0:
            raise ValueError(f"norm.eps is {eps}; it needs to be at least 0")
        return {"eps": eps}

    def _out_view(self, axes: _Axes, v: View, shape: tuple[int, ...]) -> View:
        if self.out is None:
            return axes.canonical(new_output_view(v, shape), has_channels=True)
        return checks.with_type_of(v, axes.of_value_heads("out", self.out, shape[-1]))


class _Axes:
    """The sizes that q and v fix, and the views `[row, token, Hk, G, channel]` of the tensors that follow them."""

    def __init__(self, check: Checker, call: LayerCall) -> None:
        self._check, ragged = check, call.cu_seqlens is not None
        forms: list[Shape] = [["N"], [1, "N"]] if ragged else [["B"], ["B", "T"]]
        q = check.view("q", call.q, *([*form, "Hk", "DK"] for form in forms))
        self.leading, (key_heads, key_dim) = q.shape[:-2], q.shape[-2:]
        v = check.view("v", call.v, [*self.leading, "Hv", "DV"], [*self.leading, key_heads, "Hv/Hk", "DV"])
        heads = v.shape[-2] * (key_heads if len(v.shape) > len(q.shape) else 1)
        fusion = {"conv": call.conv is not None, "norm": call.norm is not None}
        self.request = Request("gdn", key_heads, heads, key_dim, v.shape[-1], v.dtype, "dk", **fusion)
        self._heads: list[Shape] = [[*self.leading, heads], [*self.leading, key_heads, self.request.group]]
        self.state_shape: Shape = ["slots", heads, v.shape[-1], key_dim]
        a = check.view("a", call.a, *self._heads, *([*shape, key_dim] for shape in self._heads))
        if list(a.shape) not in self._heads:
            self.request = replace(self.request, kind="kda")

        self.edges = check.view("cu_seqlens", call.cu_seqlens, ["B + 1"], types=INTEGERS) if ragged else None
        self.rows = self.leading[0] if self.edges is None else self.edges.shape[0] - 1
        self.tokens = self.leading[-1] if ragged or len(self.leading) == 2 else 1
        self._check_limits()

    def _check_limits(self) -> None:
        if self.rows < 0:
            raise ValueError("cu_seqlens has shape [0]; it needs [B + 1], so at least one element")
        if self.rows * self.request.value_heads > MAX_ROW_HEADS:
            raise ValueError(f"v has {self.rows} rows of {self.request.value_heads} heads; the limit is 2^25 in all")
        if self.tokens > MAX_TOKENS:
            raise ValueError(f"q has {self.tokens} tokens; the limit is 2^31 - 1")

    def of_key_heads(self, label: str, tensor: object) -> View:
        shape = [*self.leading, self.request.key_heads, self.request.key_dim]
        return self._by_row_and_token(self._check.view(label, tensor, shape))

    def of_value_heads(self, label: str, tensor: object, *channels: int) -> View:
        view = self._check.view(label, tensor, *([*shape, *channels] for shape in self._heads))
        return self.canonical(view, has_channels=bool(channels))

    def of_decays(self, a: object) -> View:
        if self.request.kind == "kda":
            return self.of_value_heads("a", a, self.request.key_dim)
        return self.of_value_heads("a", a).unsqueeze(4)

    def canonical(self, view: View, *, has_channels: bool) -> View:
        view = self._by_row_and_token(view)
        is_grouped = len(view.shape) - has_channels == 4
        return view if is_grouped else view.unflatten(2, self.request.key_heads, self.request.group)

    def _by_row_and_token(self, view: View) -> View:
        """With `cu_seqlens` there is one row, which every row of the call indexes with stride 0."""
        return view if len(self.leading) == 2 else view.unsqueeze(1 if self.edges is None else 0)


def layout_of(state: View, needs_alignment: bool) -> Layout:
    operand = pool_operand(state)
    if needs_alignment and not operand.aligned:
        return "strided"
    return "dk" if operand.strides[3] == 1 else "dv" if operand.strides[2] == 1 else "strided"
