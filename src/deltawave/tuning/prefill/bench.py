"""Prefill's benchmark: every arm is checked, and then they are timed side by side."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from deltawave.compiler.ir import BF16
from deltawave.dispatch.ids import CPU_ID
from deltawave.dispatch.prefill import choose_prefill, size_of
from deltawave.runtime.interface import Runtime
from deltawave.tuning.bench import FORMAT, PeerResult, enter_peer, environment, layer_entry
from deltawave.tuning.prefill.peers import PEERS
from deltawave.tuning.prefill.workload import PromptWorkload
from deltawave.tuning.shapes import Prompts
from deltawave.tuning.timing import host_time, race
from deltawave.tuning.workload import Arm, WrongResult

_OURS = "deltawave"


@torch.no_grad()
def measure(
    runtime: Runtime, prompts: Prompts, *, rounds: int, config: str | None = None, peers: bool = True
) -> dict[str, Any]:
    work = PromptWorkload(prompts, runtime)
    arms = {_OURS: work.ours(config)}
    try:
        error = work.check(arms[_OURS])
    except WrongResult as wrong:
        raise WrongResult(f"{prompts}: {wrong}") from None
    makers = PEERS[runtime.target.family] if peers else {}
    statuses = {name: enter_peer(runtime, work, arms, name, make) for name, make in makers.items()}
    us = race(runtime, work, arms, rounds)
    host = {name: host_time(runtime, work, arm) for name, arm in arms.items() if runtime.target.is_gpu}
    return layer_entry(prompts.shape.request) | {
        "case": prompts.shape.case,
        "rows": prompts.rows,
        "tokens": prompts.length,
        "config": _config_id(runtime, prompts, config),
        "error": error,
        "us": us[_OURS],
        "host_us": host.get(_OURS),
        "workspace_bytes": _allocated(runtime, arms[_OURS]),
        "peers": {name: vars(PeerResult(us.get(name), host.get(name), status)) for name, status in statuses.items()},
    }


def report(runtime: Runtime, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The summary has, for each case and peer, the geometric mean and the worst of the speedups."""
    speedups = defaultdict(list)
    for result in results:
        for name, peer in result["peers"].items():
            if peer["us"] is not None:
                speedups[result["case"], name].append(peer["us"] / result["us"])
    summary = [
        {"case": case, "peer": name, "speedup": statistics.geometric_mean(each), "worst_speedup": min(each)}
        for (case, name), each in speedups.items()
    ]
    return {"format": FORMAT, "operation": "prefill", **environment(runtime), "results": results, "summary": summary}


def _config_id(runtime: Runtime, prompts: Prompts, pin: str | None) -> str:
    if not runtime.target.is_gpu:
        return CPU_ID
    request, strength = prompts.shape.request, prompts.shape.beta_scale if prompts.shape.request.fused else None
    size = size_of(prompts.rows, prompts.rows * prompts.length, request.value_heads, runtime.processors)
    return choose_prefill(request, runtime.target, (BF16, BF16, BF16), strength, pin)[size].id


def _allocated(runtime: Runtime, arm: Arm) -> int | None:
    """The most that a call holds, as PyTorch's allocator for the GPU counts it."""
    if runtime.device == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats(runtime.device)
    arm.call(0)
    return torch.cuda.max_memory_allocated(runtime.device) - torch.cuda.memory_allocated(runtime.device)
