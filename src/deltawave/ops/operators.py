"""The calls as `torch.library` operators, which is how `torch.compile` and `torch.export` see them.

An eager call goes past the dispatcher, which would cost more than all the rest of it. Every operator writes into
tensors that it is given and returns nothing, so that its fake implementation has nothing to do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deltawave.kernels.request import Convention
from deltawave.ops.layer import LayerCall
from deltawave.ops.parts import Conv, Gate, Norm, Snapshots
from deltawave.ops.records import Records

_library = torch.library.Library("deltawave", "FRAGMENT")

_LAYER = (
    "Tensor(a!) out, Tensor(b!) state, Tensor(c!)? taps, Tensor(d!)? snapshot_state, Tensor(e!)? snapshot_taps, "
    "Tensor(f!)[] records, Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor? source, "
    "Tensor? A_log, Tensor? dt_bias, float? lower_bound, float beta_scale, Tensor? conv_weight, Tensor? conv_bias, "
    "Tensor? z, Tensor? norm_weight, float eps, str activation, Tensor? read_indices, Tensor? write_indices, "
    "SymInt? null_slot, Tensor? cu_seqlens, Tensor? has_initial_state, Tensor? accepted, Tensor? snapshot_indices, "
    "Tensor? snapshot_positions, SymInt? journal_null_slot, float? scale, bool l2norm, bool loads, bool stores, "
    "bool snapshots_every_token, SymInt snapshot_spacing, SymInt snapshot_interval, bool? raw_beta, "
    "str? config, bool validate"
)
_AS_THEY_ARE = (
    *("q", "k", "v", "a", "b", "state", "source", "read_indices", "write_indices", "null_slot", "cu_seqlens"),
    *("has_initial_state", "accepted", "scale", "l2norm"),
)


def define(name: str, parameters: str, run: Callable[..., object]) -> Callable[..., None]:
    """Make `torch.ops.deltawave.<name>`. `run` gets its arguments by name. The result takes them so too."""
    names = [parameter.split()[-1] for parameter in parameters.split(", ")]

    def kernel(*arguments: object) -> None:
        run(**dict(zip(names, arguments, strict=True)))

    _library.define(f"{name}({parameters}) -> ()")
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"deltawave::{name}", lambda *arguments: None, lib=_library)
    operator = getattr(torch.ops.deltawave, name).default

    def call(**arguments: Any) -> None:
        operator(*[_detached(arguments[name]) for name in names])

    return call


def _detached(argument: object) -> object:
    return argument.detach() if isinstance(argument, Tensor) and argument.requires_grad else argument


def layer_operator(
    name: str, run: Callable[[LayerCall, str | None, bool], Tensor]
) -> Callable[[LayerCall, str | None, bool], Tensor]:
    operator = define(name, _LAYER, lambda config, validate, **flat: run(_assemble(**flat), config, validate))

    def call(layer: LayerCall, config: str | None, validate: bool) -> Tensor:
        layer.check_parts()
        out: Tensor = layer.out
        if out is None:
            out = layer.v.new_empty(*layer.q.shape[:-2], *layer.state.shape[1:3])
        operator(**_flatten(layer), out=out, config=config, validate=validate)
        return out

    return call


def _flatten(layer: LayerCall) -> dict[str, Any]:
    def fields(part: object, **names: str) -> dict[str, Any]:
        return {name: None if part is None else getattr(part, field) for name, field in names.items()}

    gate, norm, journal, snapshots = layer.gate, layer.norm, layer.journal, layer.snapshots
    apart = None if snapshots is None or layer.snapshots_in_own_pools else snapshots
    return {
        **{name: getattr(layer, name) for name in _AS_THEY_ARE},
        **fields(gate, A_log="A_log", dt_bias="dt_bias", lower_bound="lower_bound"),
        "beta_scale": layer.beta_scale if gate is None or layer.convention.raw_beta else gate.beta_scale,
        **fields(layer.conv, taps="state", conv_weight="weight", conv_bias="bias"),
        **fields(norm, z="z", norm_weight="weight"),
        **({"eps": 0.0, "activation": ""} if norm is None else fields(norm, eps="eps", activation="activation")),
        **fields(snapshots, snapshot_indices="indices", snapshot_positions="positions"),
        **fields(apart, snapshot_state="state", snapshot_taps="conv_state"),
        **fields(journal, journal_null_slot="null_slot"),
        "records": [] if journal is None else list(journal.tensors.values()),
        **layer.convention._asdict(),
    }


def _assemble(**flat: Any) -> LayerCall:
    def part(kind: Callable[..., Any], *names: str) -> Any:
        given = [flat[name] for name in names]
        return kind(*given) if any(isinstance(x, Tensor) for x in given) else None

    records = flat["records"]
    return LayerCall(
        **{name: flat[name] for name in (*_AS_THEY_ARE, "out", "beta_scale")},
        gate=part(Gate, "A_log", "dt_bias", "lower_bound", "beta_scale"),
        conv=part(Conv, "taps", "conv_weight", "conv_bias"),
        norm=part(Norm, "z", "norm_weight", "eps", "activation"),
        snapshots=part(Snapshots, "snapshot_indices", "snapshot_positions", "snapshot_state", "snapshot_taps"),
        journal=Records.of(flat["state"], flat["taps"], records, flat["journal_null_slot"]) if records else None,
        convention=Convention._make(map(flat.get, Convention._fields)),
    )
