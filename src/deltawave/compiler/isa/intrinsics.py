"""Every AMDGPU intrinsic that the compiler may emit. After adding a row, run `deltawave isa --regenerate`."""

from __future__ import annotations

from dataclasses import dataclass

PREFIX = "llvm.amdgcn."


@dataclass(frozen=True)
class Intrinsic:
    name: str
    """LLVM's, less `PREFIX`."""
    result: str
    operands: tuple[str, ...]
    """LLVM types. One that is followed by a value is an immediate, and the probe uses that value."""
    operation: str
    instruction: str
    instead: str = "compile for one of those targets"
    sample: str = ""
    """A line of assembly, for an instruction on which LLVM fails an assertion where it should refuse."""


def _mfma(shape: str, element: str, instruction: str) -> Intrinsic:
    operands = (f"<4 x {element}>", f"<4 x {element}>", "<4 x float>", "i32 0", "i32 0", "i32 0")
    return Intrinsic(f"mfma.f32.{shape}", "<4 x float>", operands, "multiply", instruction, "go token by token")


def _fp8_conversions(kind: str) -> tuple[Intrinsic, ...]:
    narrow, widen, scaled = f"cvt.pk.{kind}.f32", f"cvt.pk.f32.{kind}", f"cvt.scalef32.pk.f32.{kind}"
    v_narrow, v_widen, v_scaled = ("v_" + name.replace(".", "_") for name in (narrow, widen, scaled))
    return (
        Intrinsic(narrow, "i32", ("float", "float", "i32", "i1 true"), "fp8.narrow", v_narrow),
        Intrinsic(widen, "<2 x float>", ("i32", "i1 true"), "fp8.widen", v_widen),
        Intrinsic(
            scaled,
            "<2 x float>",
            ("i32", "float", "i1 true"),
            "fp8.widen_scaled",
            v_scaled,
            "convert with fp8.widen and multiply",
            sample=f"{v_scaled} v[0:1], v2, v3",
        ),
    )


_SWIZZLE_INSTEAD = "pin a tile with WTK of at most 16 and dpp_reduce, without norm"

INTRINSICS = {
    row.name: row
    for row in (
        Intrinsic("workitem.id.x", "i32", (), "thread_id", "the launch's register v0"),
        Intrinsic("workgroup.id.x", "i32", (), "group_id", "the launch's workgroup register"),
        Intrinsic("exp2.f32", "float", ("float",), "exp2", "v_exp_f32"),
        Intrinsic("rcp.f32", "float", ("float",), "reciprocal", "v_rcp_f32"),
        Intrinsic("rsq.f32", "float", ("float",), "rsqrt", "v_rsq_f32"),
        Intrinsic(
            "update.dpp.i32",
            "i32",
            ("i32", "i32", "i32 320", "i32 15", "i32 15", "i1 true"),
            "lane_sum",
            "v_mov_b32_dpp",
        ),
        Intrinsic("ds.swizzle", "i32", ("i32", "i32 4127"), "lane_sum", "ds_swizzle_b32", _SWIZZLE_INSTEAD),
        Intrinsic("ds.bpermute", "i32", ("i32", "i32"), "lane_sum", "ds_bpermute_b32", "run the norm apart"),
        Intrinsic("s.barrier", "void", (), "barrier", "s_barrier", "run the conv and the norm apart"),
        Intrinsic("sched.barrier", "void", ("i32 0",), "schedule_fence", "a fence for LLVM's scheduler"),
        Intrinsic("wave.barrier", "void", (), "wave_barrier", "a fence for LLVM's passes"),
        Intrinsic("readfirstlane.i32", "i32", ("i32",), "wave_id", "v_readfirstlane_b32"),
        _mfma("16x16x16bf16.1k", "i16", "v_mfma_f32_16x16x16_bf16"),
        _mfma("16x16x16f16", "half", "v_mfma_f32_16x16x16_f16"),
        *_fp8_conversions("fp8"),
        *_fp8_conversions("bf8"),
    )
}
