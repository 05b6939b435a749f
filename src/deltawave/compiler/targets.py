"""What each target can do, as data. It is read before LLVM is called, since LLVM aborts on what it cannot do."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

Matrix: TypeAlias = Literal["mma.sync", "wgmma", "mfma", "wmma.gfx11", "wmma.gfx12"]


@dataclass(frozen=True)
class Target:
    name: str
    family: Literal["nvidia", "amd", "cpu"]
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
    matrix: Matrix | None = None
    """The matrix instruction. A kernel has to opt into `wgmma`, since code with it runs on sm_90 alone."""
    matrix_depth: int = 16
    """The most terms that it sums for one element."""
    transposes_reads: bool = False
    """Whether a wave can read a 16-bit tile of shared memory transposed."""
    copies_async: bool = False
    """Whether a copy to shared memory can go on without registers."""
    has_mbarriers: bool = False
    """Whether some waves can signal others without waiting for them."""
    matrix_flushes: bool = False
    """Whether the matrix instruction takes subnormal operands for zero."""
    converts_f16: bool = True
    fp8: Literal["ocp", "fnuz"] | None = None
    """The dialect of its fp8 conversions. Without any, kernels convert OCP's in arithmetic."""
    fp8_saturates: bool = False
    """Whether those give the largest finite number for whatever is larger."""
    scales_fp8: bool = False
    """Whether one instruction widens fp8 and applies a scale."""
    refusal: str | None = None
    """Why no code is made for it. Its configurations can still be listed and simulated."""

    @property
    def is_gpu(self) -> bool:
        return self.family != "cpu"

    @property
    def with_wgmma(self) -> Target:
        return replace(self, matrix="wgmma", llvm_cpu="sm_90a")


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
    shared_bytes=99 << 10,
    matrix="mma.sync",
    transposes_reads=True,
    copies_async=True,
    has_mbarriers=True,
)
_HOPPER = replace(
    _AMPERE,
    llvm_cpu="sm_90",
    llvm_features="+ptx80",
    dependent_launch=True,
    max_cluster=8,
    fp8="ocp",
    fp8_saturates=True,
)

# The driver compiles PTX forwards, so a later chip takes the PTX of the last one whose instructions we use.
# Above 48 KiB, shared memory has to be dynamic, and the launch has to ask for it.
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
NVIDIA_TARGETS: dict[str, Target] = {
    f"sm_{number}": replace(_HOPPER if number >= 90 else _AMPERE, name=f"sm_{number}", shared_bytes=kib << 10)
    for number, kib in _SHARED_KIB.items()
}


def _amd(name: str, wave_size: int, simd_registers: int, lds_kib: int, **abilities: Any) -> Target:
    """A workgroup spreads over four SIMD units, each with `simd_registers` for every lane."""
    return Target(
        name=name,
        family="amd",
        triple="amdgcn-amd-amdhsa",
        llvm_cpu=name,
        llvm_features="",
        vector_bytes=16,
        wave_size=wave_size,
        max_threads=1024,
        lane_registers=256,
        workgroup_registers=4 * wave_size * simd_registers,
        shared_bytes=lds_kib << 10,
        **abilities,
    )


_CDNA4 = {"matrix": "mfma", "matrix_depth": 32, "transposes_reads": True, "fp8": "ocp", "scales_fp8": True}
_RDNA3 = {"matrix": "wmma.gfx11"}
_RDNA4 = {"matrix": "wmma.gfx12", "fp8": "ocp"}
_NO_ENTRY_SEQUENCE = (
    "its kernels have to begin with a sequence that LLVM 22 does not emit, and llvmlite has no later LLVM"
)

AMD_TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        _amd("gfx950", 64, simd_registers=512, lds_kib=160, **_CDNA4),
        _amd("gfx942", 64, simd_registers=512, lds_kib=64, matrix="mfma", fp8="fnuz"),
        _amd("gfx90a", 64, simd_registers=512, lds_kib=64, matrix="mfma", matrix_flushes=True),
        _amd("gfx908", 64, simd_registers=256, lds_kib=64),
        _amd("gfx1151", 32, simd_registers=1536, lds_kib=64, **_RDNA3),
        _amd("gfx1201", 32, simd_registers=1536, lds_kib=64, **_RDNA4),
        _amd("gfx1250", 32, simd_registers=1024, lds_kib=320, fp8="ocp", refusal=_NO_ENTRY_SEQUENCE),
        _amd("gfx10-3-generic", 32, simd_registers=1024, lds_kib=64),
        _amd("gfx11-generic", 32, simd_registers=1024, lds_kib=64, **_RDNA3),
        _amd("gfx12-generic", 32, simd_registers=1024, lds_kib=64, **_RDNA4),
    )
}
_GENERIC_MEMBERS = {
    "gfx10-3-generic": tuple(f"gfx103{number}" for number in range(7)),
    "gfx11-generic": ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153"),
    "gfx12-generic": ("gfx1200",),
}

GPU_TARGETS = NVIDIA_TARGETS | AMD_TARGETS


def nvidia_target(major: int, minor: int) -> Target:
    """The target for a compute capability, including ones newer than the table."""
    if major < 8:
        raise ValueError(f"this GPU has compute capability {major}.{minor}; deltawave needs 8.0 (sm_80) or later")
    name = f"sm_{major}{minor}"
    return NVIDIA_TARGETS.get(name) or replace(_HOPPER if major >= 9 else _AMPERE, name=name)


def amd_target(target_id: str, called: str = "this GPU") -> Target:
    """The target for a device such as `gfx942:sramecc+:xnack-`. Code is built to load under any such settings."""
    chip = target_id.partition(":")[0]
    if chip == "gfx1250-strict":
        raise ValueError(f"{called} is {chip!r}: gfx1250's A0 silicon, a target of its own that LLVM 22 lacks")
    name = next((generic for generic, members in _GENERIC_MEMBERS.items() if chip in members), chip)
    if name not in AMD_TARGETS:
        raise ValueError(f"{called} is {chip!r}; deltawave needs one of {', '.join(AMD_TARGETS)}")
    return AMD_TARGETS[name]


def gpu_target(name: str, called: str = "the target") -> Target:
    """The target that a user names."""
    if isinstance(name, str) and name.startswith("gfx"):
        return amd_target(name, called)
    if not isinstance(name, str) or name not in GPU_TARGETS:
        raise ValueError(f"{called} is {name!r}; it needs to be one of {', '.join(GPU_TARGETS)}")
    return GPU_TARGETS[name]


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
