"""A shape's tensors, the right answer for them, and the ways to get it."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from deltawave.kernels.family import Family
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.ops.decode import decode
from deltawave.ops.layer import check_layer, layer_operation
from deltawave.ops.operation import Arguments
from deltawave.ops.prefill import prefill
from deltawave.runtime.devices import running_on
from deltawave.runtime.interface import Runtime
from deltawave.tuning.accuracy import head_error, limit
from deltawave.tuning.shapes import BATCHES, Shape

_PUBLIC: dict[str, Callable[..., Tensor]] = {"decode": decode, "journal": decode, "prefill": prefill}


class WrongResult(ValueError):
    pass


@dataclass(frozen=True)
class Arm:
    """One way to do a workload's call."""

    call: Callable[[int], Any]
    """Runs the call with this number, and returns the output."""
    new_state: Callable[[], Tensor] | None = None
    """Where the first call's new state is, if not in the pool."""
    tolerance: float | None = None
    """In place of our own limits, for a peer that rounds between its stages."""
    fused: bool = True
    """Whether it does the conv and the norm, if the shape has them."""
    flush: Callable[[], None] | None = None
    """Of an arm whose pool lags behind."""


class Workload(ABC):
    method: ClassVar[str]
    """What a time is of, and on what."""
    columns: ClassVar[Mapping[str, str]] = {}
    """The report's fields for the arms besides ours and the peers', each with its heading."""
    batches: ClassVar[Sequence[int]] = BATCHES
    is_cyclic: ClassVar[bool] = False
    """If so, a time has to be of all `count` calls."""
    summarises_each_peer: ClassVar[bool] = False
    """If not, the summary is only over each shape's fastest."""
    reports_memory: ClassVar[bool] = False
    """If so, the report has each arm's peak on a GPU."""
    count: int
    """Its different calls."""

    def __init__(self, family: Family[Any], shape: Shape, runtime: Runtime) -> None:
        self.family, self.shape, self.request, self.runtime = family, shape, shape.request, runtime
        self.device, self._generator = runtime.device, torch.Generator(runtime.device).manual_seed(0)

    @staticmethod
    @abstractmethod
    def needed_bytes(shape: Shape) -> int: ...

    @abstractmethod
    def arguments(self, number: int) -> Arguments: ...

    @abstractmethod
    def check(self, arm: Arm) -> float:
        """Run it from the starting state; the worst error, if every result is within its limit."""

    @abstractmethod
    def facts(self, arm: Arm, us: float) -> dict[str, Any]:
        """The report's fields that are not times."""

    @classmethod
    def label(cls, shape: Shape) -> str:
        """As a sweep's results have it."""
        return f"{shape.case} {shape.heads} batch {shape.batch}"

    @classmethod
    def to_sweep(cls, layers: Sequence[Shape], band: str | None, processors: int) -> Sequence[Shape]:
        """Which of these layers, all at batch 1, stand for a band when the user names none."""
        return layers

    @classmethod
    def refuse_too_large(cls, shape: Shape, runtime: Runtime) -> None:
        """A host that runs out of memory ends the process without a word."""
        if (needed := cls.needed_bytes(shape)) > runtime.memory_bytes:
            sizes = (
                f"about {needed / 2**30:.0f} GiB of memory, and {runtime.name} has {runtime.memory_bytes / 2**30:.0f}"
            )
            raise ValueError(f"checking and timing {cls.label(shape)} takes {sizes}")

    def ours(self, config: str | None = None, **changes: Any) -> Arm:
        calls = [
            functools.partial(self._operation, **self.arguments(n) | changes, config=config) for n in range(self.count)
        ]
        return Arm(lambda number: calls[number]())

    def arms(self, config: str | None) -> dict[str, Arm]:
        """By their fields in the report."""
        return {"us": self.ours(config)}

    def floor(self) -> Arm | None:
        """What only moves the bytes, and is not checked."""
        return None

    def peak_bytes(self, arm: Arm) -> int | None:
        """The most that a call holds beyond its inputs, as PyTorch's allocator for the GPU counts it."""
        if self.device == "cpu":
            return None
        torch.cuda.reset_peak_memory_stats(self.device)
        held = torch.cuda.memory_allocated(self.device)
        arm.call(0)
        return torch.cuda.max_memory_allocated(self.device) - held

    @property
    def signature(self) -> LayerSignature:
        with running_on(self.runtime):
            return check_layer(layer_operation(self.family).check(**_with_records(self.arguments(0))))[0]

    def _operation_of_family(self, **arguments: Any) -> Any:
        return layer_operation(self.family).call(**_with_records(arguments))

    @property
    def _operation(self) -> Callable[..., Any]:
        return _PUBLIC.get(self.family.name, self._operation_of_family)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).bfloat16()

    @staticmethod
    def _worst_error(arm: Arm, results: Mapping[str, Tensor], expected: Mapping[str, Tensor], most: float = 0) -> float:
        errors = []
        for name, got in results.items():
            errors.append(head_error(got.reshape(expected[name].shape), expected[name]))
            if errors[-1] > (arm.tolerance or most or limit(got.dtype)):
                raise WrongResult(f"the {name} differs from the reference by {errors[-1]:.1e}")
        return max(errors)


def _with_records(arguments: Arguments) -> Arguments:
    return arguments | {"journal": getattr(arguments.get("journal"), "_records", None)}
