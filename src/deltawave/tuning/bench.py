"""The benchmark: every arm is checked against the reference, and then they are timed side by side."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

import deltawave
from deltawave.compiler.codegen import LLVM_VERSION
from deltawave.dispatch.ids import CPU_ID, format_id
from deltawave.dispatch.select import choose, for_batch
from deltawave.kernels.request import Request
from deltawave.runtime.interface import Runtime
from deltawave.tuning.peers import aiter, cpu, gpu
from deltawave.tuning.peers.common import Unavailable
from deltawave.tuning.shapes import Shape
from deltawave.tuning.timing import host_time, race
from deltawave.tuning.workload import Arm, Timed, Workload, WrongResult

FORMAT = 1
_Work = TypeVar("_Work", bound=Timed)
_OURS, _SERIAL, _PLAIN, _FLOOR = "deltawave", "deltawave, no dependent launch", "deltawave, plain", "floor"


@dataclass(frozen=True)
class PeerResult:
    us: float | None = None
    host_us: float | None = None
    status: str = "ok"


@dataclass(frozen=True)
class Result:
    shape: Shape
    config: str
    error: float
    us: float
    floor_us: float
    peers: Mapping[str, PeerResult]
    host_us: float | None
    serial_us: float | None
    """Without dependent launch, on a GPU that has it."""
    plain_us: float | None
    """Of a fused shape: the same call without conv and norm."""

    @property
    def gigabytes_per_second(self) -> float:
        return self.shape.moved_bytes / self.us / 1e3

    @property
    def fastest_peer_us(self) -> float | None:
        return min((peer.us for peer in self.peers.values() if peer.us is not None), default=None)

    @property
    def speedup(self) -> float | None:
        return None if self.fastest_peer_us is None else self.fastest_peer_us / self.us


@torch.no_grad()
def measure(runtime: Runtime, shape: Shape, *, rounds: int, config: str | None = None, peers: bool = True) -> Result:
    work = Workload(shape, runtime.device)
    arms = {_OURS: work.ours(config)}
    if serial := _without_dependent_launch(runtime):
        arms[_SERIAL] = work.ours(config, serial)
    if shape.request.fused:
        arms[_PLAIN] = work.ours(fused=False)
    try:
        error = max(work.check(arm) for arm in arms.values())
    except WrongResult as wrong:
        raise WrongResult(f"{shape}: {wrong}") from None
    arms[_FLOOR] = work.floor()
    makers = {"nvidia": gpu.PEERS, "amd": aiter.PEERS, "cpu": cpu.PEERS}[runtime.target.family] if peers else {}
    statuses = {name: enter_peer(runtime, work, arms, name, make) for name, make in makers.items()}

    us = race(runtime, work, arms, rounds)
    eager = [name for name in (_OURS, *makers) if name in arms and runtime.target.is_gpu]
    host = {name: host_time(runtime, work, arms[name]) for name in eager}
    results = {name: PeerResult(us.get(name), host.get(name), status) for name, status in statuses.items()}
    chosen = CPU_ID
    if runtime.target.is_gpu:
        chosen = format_id(for_batch(choose(shape.request, runtime.target, config), shape.batch).spec.config)
    return Result(
        shape, chosen, error, us[_OURS], us[_FLOOR], results, host.get(_OURS), us.get(_SERIAL), us.get(_PLAIN)
    )


def enter_peer(runtime: Runtime, work: _Work, arms: dict[str, Arm], name: str, make: Callable[[_Work], Arm]) -> str:
    """Add a peer to `arms` if it runs, is right and can be recorded; say how that went."""
    try:
        arm = make(work)
        work.check(arm)
        runtime.record(functools.partial(arm.call, 0))
    except Unavailable as reason:
        return str(reason)
    except Exception as failure:  # Whatever a peer raises is a result to report.
        return f"failed: {type(failure).__name__}: {' '.join(str(failure).split())[:200]}"
    arms[name] = arm
    return "ok"


@functools.cache
def _without_dependent_launch(runtime: Runtime) -> Runtime | None:
    return runtime.without_dependent_launch() if runtime.target.dependent_launch else None


def summarise(results: Sequence[Result]) -> list[dict[str, Any]]:
    """For each case, the geometric mean and the worst of the speedups over each shape's fastest peer."""
    by_case = defaultdict(list)
    for result in results:
        if result.fastest_peer_us is not None:
            by_case[result.shape.case].append((result.fastest_peer_us, result))
    summaries = []
    for case, pairs in by_case.items():
        speedups = [peer / result.us for peer, result in pairs]
        serial = [peer / result.serial_us for peer, result in pairs if result.serial_us]
        summaries.append(
            {"case": case, "speedup": statistics.geometric_mean(speedups), "worst_speedup": min(speedups)}
            | {"speedup_without_dependent_launch": statistics.geometric_mean(serial) if serial else None}
        )
    return summaries


def environment(runtime: Runtime) -> dict[str, Any]:
    return {
        "device": runtime.name,
        "target": runtime.target.name,
        "deltawave": deltawave.__version__,
        "torch": str(torch.__version__),
        "llvm": ".".join(map(str, LLVM_VERSION)),
    } | ({} if runtime.target.is_gpu else {"threads": torch.get_num_threads()})


def layer_entry(request: Request) -> dict[str, Any]:
    return {
        "gate": request.kind,
        "heads": [request.key_heads, request.value_heads],
        "dims": [request.key_dim, request.value_dim],
        "state": request.state.value,
        "layout": request.layout,
        "conv": request.conv,
        "norm": request.norm,
    }


def report(runtime: Runtime, results: Sequence[Result]) -> dict[str, Any]:
    def entry(result: Result) -> dict[str, Any]:
        return layer_entry(result.shape.request) | {
            "batch": result.shape.batch,
            "config": result.config,
            "error": result.error,
            "us": result.us,
            "gb_per_s": result.gigabytes_per_second,
            "floor_us": result.floor_us,
            "host_us": result.host_us,
            "us_without_dependent_launch": result.serial_us,
            "us_without_conv_and_norm": result.plain_us,
            "speedup": result.speedup,
            "peers": {name: vars(peer) for name, peer in result.peers.items()},
        }

    return {"format": FORMAT, **environment(runtime), "results": [*map(entry, results)], "summary": summarise(results)}
