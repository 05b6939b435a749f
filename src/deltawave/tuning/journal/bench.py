"""Each arm is checked over whole cycles, and then timed over whole cycles, so that the folds are in the average."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from deltawave.runtime.interface import Runtime
from deltawave.tuning.bench import FORMAT, enter_peer, environment, layer_entry
from deltawave.tuning.journal.peers import REPLAY, VERIFY
from deltawave.tuning.journal.workload import Cycles
from deltawave.tuning.peers import gpu
from deltawave.tuning.shapes import Steps
from deltawave.tuning.timing import race
from deltawave.tuning.workload import Arm, WrongResult

_OURS, _WIDE, _PLAIN = "deltawave", "deltawave, f32 keys", "deltawave, no journal"


@torch.no_grad()
def measure(
    runtime: Runtime, steps: Steps, *, rounds: int, config: str | None = None, peers: bool = True
) -> dict[str, Any]:
    work = Cycles(steps, runtime.device)
    keys = {_OURS: torch.float32} if work.request.conv else {_OURS: torch.bfloat16, _WIDE: torch.float32}
    arms = {name: work.journalled(config, dtype) for name, dtype in keys.items()} | {_PLAIN: work.plain()}
    try:
        errors = {name: work.check(arm) for name, arm in arms.items()}
    except WrongResult as wrong:
        raise WrongResult(f"{steps}: {wrong}") from None
    makers: Mapping[str, Callable[[Cycles], Arm]] = {}
    if peers and runtime.target.family == "nvidia":
        makers = {**gpu.PEERS, **REPLAY} if steps.tokens == 1 else VERIFY
    statuses = {name: enter_peer(runtime, work, arms, name, make) for name, make in makers.items()}
    for name, number in itertools.product(keys, range(work.count)):  # An empty journal's first cycle has no fold.
        arms[name].call(number)
    us = race(runtime, work, arms, rounds, whole=True)
    return layer_entry(steps.shape.request) | {
        "case": steps.shape.case,
        "batch": steps.shape.batch,
        "tokens": steps.tokens,
        "accepted": steps.accepted,
        "depth": steps.depth,
        "error": errors[_OURS],
        "us": us[_OURS],
        "us_with_f32_keys": us.get(_WIDE),
        "us_without_journal": us[_PLAIN],
        "peers": {name: {"us": us.get(name), "status": status} for name, status in statuses.items()},
    }


def report(runtime: Runtime, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"format": FORMAT, "operation": "journal", **environment(runtime), "results": list(results)}
