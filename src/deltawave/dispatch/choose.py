"""Choosing a configuration, for any family: the pin if there is one, else the table's rows, else their nearest kin."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import CPU_ID, format_id, has_tile_of, parse_id, refusal
from deltawave.dispatch.space import Space
from deltawave.dispatch.table import table_for
from deltawave.kernels.config import Config
from deltawave.kernels.family import Choice, Family, Measured
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Plan

AUTO = "auto"


def choose(family: Family[Any], signature: LayerSignature, target: Target, pin: str | None = None) -> Sequence[Choice]:
    """A choice for each band of calls, smallest first."""
    pin = None if pin == AUTO or (pin == CPU_ID and not target.is_gpu) else pin
    pinned = family.fallback if pin and family.fallback and has_tile_of(family.fallback, pin) else family
    config = None if pin is None else parse_id(pinned, pin)
    if not target.is_gpu:
        if pin is not None:
            raise refusal(pin, f"it is a GPU's; the CPU has no tiles, and the one configuration {CPU_ID!r}")
        return [Choice(None, Config(()), None, None, "the CPU's schedule has neither tiles nor knobs")]
    objection = pinned.objection(signature, target)
    if family.fallback and (pinned is not family or (objection and not pin)):
        reason = (
            "pinned, token by token"
            if pin
            else f"token by token, with {family.fallback.name}'s tile, since {objection}"
        )
        *_, choice = choose(family.fallback, signature.several.recurrence, target, pin)
        return [choice._replace(limit=None, reason=reason)]
    if objection:
        raise refusal(pin, objection) if pin else ValueError(objection)
    space = Space(family, signature, target)
    return _from_table(space) if config is None else [space.resolve(config)]


def plan_for(
    family: Family[Any], signature: LayerSignature, target: Target, pin: str | None, *, dense: bool, processors: int
) -> Plan:
    def plan(signature: LayerSignature) -> Plan:
        return family.plan(
            signature, target, choose(family, signature, target, pin), dense=dense, processors=processors
        )

    own = plan(signature)
    return replace(
        own, kin=[*own.kin, *(x for y in map(plan, family.kin(signature)) for x in (*y.variants.values(), *y.kin))]
    )


def id_of(choice: Choice) -> str:
    return format_id(choice.family, choice.config)


def _from_table(space: Space) -> Sequence[Choice]:
    family, signature, target = space.family, space.signature, space.target
    table = table_for(target, case := family.case_of(signature))
    bands, reason = table.rows[case], table.describe(case)
    if table.target != target.name:
        reason = f"borrowed from {reason}; not measured on {target.name}"
    configs, objection = family.adapt(
        signature, target, Measured(table.target, table.head_size, [x.config for x in bands])
    )
    if objection:
        reason += f"; its tile gave way to the nearest that suits the layer, since {objection}"
    choices = [
        x._replace(limit=band.limit, dropped=tuple(name for name in band.config.knobs if not x.config.has(name)))
        for band, x in zip(bands, (space.resolve(config, reason) for config in configs), strict=True)
    ]
    same_bits = len({family.rounding(choice.spec) for choice in choices}) == 1
    return choices if same_bits and family.has_bands(target) else choices[-1:]
