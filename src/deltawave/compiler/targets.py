"""What each target can do, as data. It is read before LLVM is called, since LLVM aborts on what it cannot do."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Target:
    name: str
    family: Literal["nvidia", "cpu"]
    triple: str
    llvm_cpu: str
    llvm_features: str
    vector_bytes: int
    """The widest access of one GPU lane, or the width of a CPU's vector registers."""
    wave_size: int = 1
    max_threads: int = 1
    lane_registers: int = 0
    """The 32-bit registers that one lane can name."""
    workgroup_registers: int = 0
    shared_bytes: int = 0
    """The most shared memory (LDS) that one workgroup can have."""
    dependent_launch: bool = False
    """Whether a kernel may start while the one before it drains."""
    max_cluster: int = 1
    """How many workgroups can meet at one barrier."""
    converts_f16: bool = True

    @property
    def is_gpu(self) -> bool:
        return self.family != "cpu"


_AMPERE = Target(
    name="sm_80",
    family="nvidia",
    triple="nvptx64-nvidia-cuda",
    llvm_cpu="sm_80",
    llvm_features="+ptx74",
    vector_bytes=16,
    wave_size=32,
    max_threads=1024,
    lane_registers=255,
    workgroup_registers=65536,
)
_HOPPER = replace(_AMPERE, llvm_cpu="sm_90", llvm_features="+ptx80", dependent_launch=True, max_cluster=8)

# The driver compiles PTX forwards, so a later chip takes the PTX of the last one whose instructions we use.
GPU_TARGETS: dict[str, Target] = {
    f"sm_{number}": replace(facts, name=f"sm_{number}")
    for facts, numbers in ((_AMPERE, (80, 86, 87, 89)), (_HOPPER, (90, 100, 103, 110, 120, 121)))
    for number in numbers
}


def nvidia_target(major: int, minor: int) -> Target:
    """The target for a compute capability, including ones newer than the table."""
    if major < 8:
        raise ValueError(f"this GPU has compute capability {major}.{minor}; deltawave needs 8.0 (sm_80) or later")
    return replace(_HOPPER if major >= 9 else _AMPERE, name=f"sm_{major}{minor}")


def cpu_target(triple: str, llvm_cpu: str, features: dict[str, bool]) -> Target:
    """The target for a processor, as LLVM describes it."""
    is_x86 = triple.startswith("x86_64")
    if not is_x86 and not triple.startswith(("aarch64", "arm64")):
        raise ValueError(f"this processor is {triple}; deltawave needs x86-64 or AArch64")
    return Target(
        name="cpu",
        family="cpu",
        triple=triple,
        llvm_cpu=llvm_cpu,
        llvm_features=",".join(("+" if present else "-") + name for name, present in sorted(features.items())),
        vector_bytes=64 if features.get("avx512bw") else 32 if features.get("avx2") else 16,
        converts_f16=not is_x86 or features.get("f16c", False),
    )
