"""The forward and backward passes of FLA, and on the CPU of transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

from deltawave.tuning.accuracy import TOLERANCE
from deltawave.tuning.peers import prompts, recurrences
from deltawave.tuning.peers.common import require
from deltawave.tuning.workloads.base import Arm
from deltawave.tuning.workloads.training import Training


def fla(work: Training) -> Arm:
    require(not work.request.fused)
    kernel = recurrences.fla_kernel(work)
    return _arm(work, lambda x: kernel(*(x[name][None] for name in "qkvab"), cu_seqlens=work.edges)[0])


def transformers(work: Training) -> Arm:
    kernel = prompts.transformers_kernel(work, passes=3)
    return _arm(work, lambda x: kernel(*prompts.by_value_head(work, [x[name] for name in "qkvab"]))[0])


def _arm(work: Training, forward: Callable[[Mapping[str, Tensor]], Tensor]) -> Arm:
    return Arm(lambda _: work.step(forward, work.leaves), tolerance=TOLERANCE)
