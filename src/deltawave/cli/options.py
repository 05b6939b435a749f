"""The flags that several commands share."""

from __future__ import annotations

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from deltawave.compiler.targets import GPU_TARGETS, Target, amd_target, cpu_target
from deltawave.kernels.journal.records import MAX_DEPTH
from deltawave.outputs import user_path


class GateKind(StrEnum):
    GDN = "gdn"
    KDA = "kda"


class StateType(StrEnum):
    BF16 = "bf16"
    F16 = "f16"
    F32 = "f32"


class Decays(StrEnum):
    MIXED = "mixed"
    SLOW = "slow"
    FAST = "fast"


class StateLayout(StrEnum):
    DK = "dk"
    DV = "dv"


Arch = Annotated[str, typer.Option(help=f"The target: cpu, {', '.join(GPU_TARGETS)}.")]
Dims = Annotated[str, typer.Option(metavar="DK/DV", help="The sizes of a key head and a value head.")]
Layout = Annotated[StateLayout, typer.Option(help="The state's contiguous axis.")]
Conv = Annotated[bool, typer.Option("--conv", help="Fuse the convolution.")]
Norm = Annotated[bool, typer.Option("--norm", help="Fuse the gated norm.")]
Pin = Annotated[str | None, typer.Option("--config", metavar="ID", help="Pin a configuration.")]
Tokens = Annotated[int | None, typer.Option(min=1, help="With --journal: a row's in a step. By default 1.")]
Depth = Annotated[int | None, typer.Option(min=1, max=MAX_DEPTH, help="The journal's. By default 16.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default, the best at hand.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a file that is in the way, whatever it holds.")]


def path(text: str) -> Path:
    """The parser of every path."""
    try:
        return user_path(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def pair(flag: str, text: str) -> tuple[int, int]:
    """`16/32`, or `32` for `32/32`."""
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:/\s*([0-9]{1,6})\s*)?", text)
    if match is None or not int(match[1]) or not int(match[2] or 1):
        raise ValueError(f"{flag} is {text!r}; it needs two positive numbers, such as 16/32")
    return int(match[1]), int(match[2] or match[1])


def target(arch: str) -> Target:
    if arch.startswith("gfx"):
        return amd_target(arch, called="--arch")
    if arch != "cpu" and arch not in GPU_TARGETS:
        raise ValueError(f"--arch is {arch!r}; it needs to be one of cpu, {', '.join(GPU_TARGETS)}")
    return GPU_TARGETS.get(arch) or cpu_target("x86_64", "x86-64", {})
