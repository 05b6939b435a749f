"""The benchmark, of any family: every arm is checked against the reference, and then they are timed side by side."""

from __future__ import annotations

import functools
import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

import deltawave
from deltawave.compiler.codegen import LLVM_VERSION
from deltawave.dispatch.choose import choose, id_of
from deltawave.kernels.family import Family
from deltawave.runtime.interface import Runtime
from deltawave.tuning.peers.common import Unavailable
from deltawave.tuning.peers.registry import peers_of
from deltawave.tuning.shapes import Shape
from deltawave.tuning.timing import host_time, race
from deltawave.tuning.workloads import WORKLOADS
from deltawave.tuning.workloads.base import Arm, Workload, WrongResult

FORMAT = 1
Result: TypeAlias = dict[str, Any]
"""One shape's entry in the report."""

_log = logging.getLogger("deltawave")


@torch.no_grad()
def measure(
    family: Family[Any],
    shape: Shape,
    runtime: Runtime,
    *,
    rounds: int,
    config: str | None = None,
    peers: bool = True,
    workload: str | None = None,
) -> Result:
    """On the family's own workload, unless another is named."""
    work = WORKLOADS[workload := workload or family.workload](family, shape, runtime)
    arms = work.arms(config)
    try:
        error = max(map(work.check, arms.values()))
    except WrongResult as wrong:
        raise WrongResult(f"{work.label(shape)}: {wrong}") from None
    makers = peers_of(workload, shape, runtime.target) if peers else {}
    statuses = {name: _enter_peer(work, arms, name, make) for name, make in makers.items()}
    floor = work.floor()
    us = race(work, arms | ({"floor_us": floor} if floor else {}), rounds)
    costs = {name: _costs(work, arms.get(name)) for name in ("us", *makers)}
    fastest, request = min((us[name] for name in makers if name in us), default=None), shape.request
    return {
        **{"case": shape.case, "gate": request.kind, "heads": [request.key_heads, request.value_heads]},
        **{"dims": [request.key_dim, request.value_dim], "state": request.state.value, "layout": request.layout},
        **{"conv": request.conv, "norm": request.norm, "config": _chosen(work, config), "error": error},
        **work.facts(arms["us"], us["us"]),
        **{field: us.get(field) for field in ("us", *work.columns)},
        **costs["us"],
        "speedup": fastest and fastest / us["us"],
        "peers": {name: {"us": us.get(name), **costs[name], "status": x} for name, x in statuses.items()},
    }


def report(operation: str, workload: str, runtime: Runtime, results: Sequence[Result]) -> dict[str, Any]:
    summary = list(_summarise(results, WORKLOADS[workload].summarises_each_peer))
    return {"format": FORMAT, "operation": operation, **environment(runtime), "results": results, "summary": summary}


def environment(runtime: Runtime) -> dict[str, Any]:
    return {
        "device": runtime.name,
        "target": runtime.target.name,
        "deltawave": deltawave.__version__,
        "torch": str(torch.__version__),
        "llvm": ".".join(map(str, LLVM_VERSION)),
    } | ({} if runtime.target.is_gpu else {"threads": torch.get_num_threads()})


def _enter_peer(work: Workload, arms: dict[str, Arm], name: str, make: Callable[[Any], Arm]) -> str:
    """Add a peer to `arms` if it runs, is right and can be recorded; say how that went."""
    torch.cuda.empty_cache()  # Dead graphs hold memory until then, and a capture that runs short cannot free it.
    try:
        work.check(arm := make(work))
        work.runtime.record(functools.partial(arm.call, 0))
    except Unavailable as reason:
        return str(reason)
    except Exception as failure:  # Whatever a peer raises is a result to report.
        _log.debug("%s failed on %s", name, work.label(work.shape), exc_info=True)
        return f"failed: {type(failure).__name__}: {' '.join(str(failure).split())[:200]}"
    arms[name] = arm
    return "ok"


def _costs(work: Workload, arm: Arm | None) -> dict[str, Any]:
    """Of an eager call. A peer that was left out has the same fields."""
    host = {"host_us": host_time(work, arm) if arm and work.runtime.target.is_gpu else None}
    return host | ({"peak_bytes": arm and work.peak_bytes(arm)} if work.reports_memory else {})


def _chosen(work: Workload, pin: str | None) -> str:
    signature, shape = work.signature, work.shape
    choices = choose(work.family, signature, work.runtime.target, pin)
    select = work.family.selector(signature, choices, work.runtime.processors)
    return id_of(choices[select(shape.batch, sum(shape.lengths) if signature.tokens == "ragged" else shape.tokens)])


def _summarise(results: Sequence[Result], each_peer: bool) -> Iterator[dict[str, Any]]:
    """For each case, the geometric mean and the worst speedup: over each shape's fastest, and over each peer."""
    pairs: dict[tuple[str, str | None], list[tuple[float, Result]]] = defaultdict(list)
    is_contested = len({name for x in results for name, peer in x["peers"].items() if peer["us"]}) > 1
    for result in results:
        times = {name: peer["us"] for name, peer in result["peers"].items() if peer["us"]}
        if times and (is_contested or not each_peer):
            pairs[result["case"], None].append((min(times.values()), result))
        for name, us in times.items() if each_peer else ():
            pairs[result["case"], name].append((us, result))
    for (case, peer), each in pairs.items():
        speedups, serial = (
            [us / x[field] for us, x in each if x.get(field)] for field in ("us", "us_without_dependent_launch")
        )
        means = {"speedup": statistics.geometric_mean(speedups), "worst_speedup": min(speedups)}
        yield {
            "case": case,
            "peer": peer,
            **means,
            "speedup_without_dependent_launch": statistics.geometric_mean(serial) if serial else None,
        }
