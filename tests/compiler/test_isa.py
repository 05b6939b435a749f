"""The instruction table: its probes, its command, and the refusals that follow from it."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

from deltawave.cli import main
from deltawave.compiler import code_object, codegen, maths
from deltawave.compiler.amdgpu.lowering import AmdgpuLowering
from deltawave.compiler.control import barrier, group_id, thread_id
from deltawave.compiler.ir import F32
from deltawave.compiler.isa import probe, table
from deltawave.compiler.isa.intrinsics import INTRINSICS, Intrinsic
from deltawave.compiler.lowering import FLOAT
from deltawave.compiler.targets import AMD_TARGETS
from deltawave.compiler.tensor import Operand, Tensor
from deltawave.compiler.trace import Trace

from support.backends import WAVE64
from support.kernels import store_kernel

SCALED_FP8 = INTRINSICS["cvt.scalef32.pk.f32.fp8"]
MFMA = Intrinsic(
    "mfma.f32.16x16x32.f16", "<4 x float>", ("<8 x half>", "<8 x half>", "<4 x float>", *["i32 0"] * 3), "mma", "v_mfma"
)
RCP = INTRINSICS["rcp.f32"]


@pytest.mark.slow
def test_the_stored_table_is_reproduced(capsys):
    assert main(["isa", "--check", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(table.path().read_text())


@pytest.mark.parametrize(
    ("intrinsic", "arch", "status", "evidence"),
    [
        (SCALED_FP8, "gfx950", "ok", ""),
        (replace(SCALED_FP8, sample=""), "gfx942", "absent", "not supported on this GPU"),  # LLVM alone accepts it.
        (SCALED_FP8, "gfx1201", "absent", "not supported on this GPU"),  # LLVM alone fails an assertion.
        (replace(SCALED_FP8, sample="v_no_such v0"), "gfx950", "probe_error", "invalid instruction"),
        (MFMA, "gfx950", "ok", ""),
        (MFMA, "gfx942", "absent", "Cannot select"),
        (replace(RCP, name="no.such.thing"), "gfx950", "probe_error", "has no such intrinsic"),
        (replace(RCP, operands=("float", "float")), "gfx950", "probe_error", "llvm.amdgcn.rcp.f32"),
        (replace(RCP, result="real"), "gfx950", "probe_error", "parsing error"),
    ],
)
def test_a_probe_tells_absence_from_its_own_failure(intrinsic, arch, status, evidence):
    finding = probe.probe(intrinsic, AMD_TARGETS[arch])
    assert finding.status == status
    assert evidence in finding.evidence


@pytest.fixture
def own_table(tmp_path, monkeypatch):
    """A copy of the table that tests may spoil, and probes that at once give what was stored."""
    findings = {name: dict(by_target) for name, by_target in table.stored().items()}
    monkeypatch.setattr(table, "TABLES", shutil.copytree(table.TABLES, tmp_path / "tables"))
    monkeypatch.setattr(probe, "probe", lambda intrinsic, target: findings[intrinsic.name][target.name])
    return findings


def test_check_reports_a_difference_and_regenerate_mends_it(own_table, capsys):
    own_table["rcp.f32"]["gfx90a"] = table.Finding("absent", "LLVM: Cannot select")
    assert main(["isa", "--check"]) == 1
    assert "rcp.f32 on gfx90a is stored as 'ok' and probed as 'absent: LLVM: Cannot select'" in capsys.readouterr().err
    assert [main(["isa", flag]) for flag in ("--regenerate", "--check")] == [0, 0]
    assert table.stored() == own_table


def test_a_probe_error_is_never_stored(own_table, capsys):
    before = table.path().read_bytes()
    own_table["rcp.f32"]["gfx90a"] = table.Finding("probe_error", "out of memory")
    assert main(["isa", "--regenerate"]) == 1
    assert "rcp.f32 on gfx90a: probe_error: out of memory" in capsys.readouterr().err
    assert table.path().read_bytes() == before


def test_without_an_assembler_no_probe_runs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setattr(probe, "probe", lambda *_: pytest.fail("a probe ran"))
    assert main(["isa", "--check"]) == 1
    assert "needs the assembler" in capsys.readouterr().err


@pytest.fixture
def no_llvm(monkeypatch):
    monkeypatch.setattr(codegen.llvm, "parse_assembly", lambda text: pytest.fail("LLVM was called"))


def reciprocal_kernel(target):
    with Trace(target) as trace:
        x = Tensor.argument("x", Operand(F32, (1,)))
        x.store(maths.reciprocal(x.load()))
    return trace.finish("reciprocal", threads=64)


def test_lowering_refuses_what_the_target_lacks(own_table, no_llvm):
    own_table["rcp.f32"] |= dict.fromkeys(list(AMD_TARGETS)[2:], table.Finding("absent", "LLVM: Cannot select"))
    table.store(own_table)
    reason = "reciprocal needs v_rcp_f32, which gfx90a lacks; it is on gfx950, gfx942; instead, compile for"
    with pytest.raises(table.Unsupported, match=reason):
        codegen.compile_kernel(reciprocal_kernel(AMD_TARGETS["gfx90a"]))


def test_lowering_refuses_an_intrinsic_that_is_not_listed(no_llvm, monkeypatch):
    monkeypatch.setattr(AmdgpuLowering, "lower_rcp", lambda self, op, x: self.call("llvm.amdgcn.sin.f32", FLOAT, x))
    with pytest.raises(table.Unsupported, match=r"sin\.f32 was never probed on gfx950"):
        codegen.compile_kernel(reciprocal_kernel(WAVE64))


def test_lowering_refuses_a_target_that_llvm_does_not_know(no_llvm):
    with pytest.raises(table.Unsupported, match="gfx999 is not in the instruction table"):
        codegen.compile_kernel(store_kernel(target=replace(WAVE64, llvm_cpu="gfx999"), threads=64))
    with pytest.raises(table.Unsupported, match=r"no code for gfx1250: .* sequence that LLVM 22 does not emit"):
        codegen.compile_kernel(store_kernel(target=AMD_TARGETS["gfx1250"]))


@pytest.mark.parametrize("content", ["", "[]", '{"format": 2}'])
def test_a_damaged_table_allows_nothing(own_table, no_llvm, content):
    table.path().write_text(content)
    with pytest.raises(table.Unsupported, match="cannot read the instruction table"):
        codegen.compile_kernel(reciprocal_kernel(WAVE64))


@pytest.mark.parametrize("target", table.known_targets(), ids=lambda target: target.name)
def test_all_of_a_targets_lds_compiles_and_more_is_refused(target):
    def kernel(floats):
        with Trace(target) as trace:
            x, shared = Tensor.argument("x", Operand(F32, (1,))), Tensor.shared("big", F32, floats)
            shared[thread_id()].store(x.load())
            barrier()
            x.store(shared[group_id()].load())
        return trace.finish("big", threads=64)

    code = codegen.compile_kernel(kernel(target.shared_bytes // 4))
    assert code_object.resources(code)["lds_bytes"] == target.shared_bytes
    with pytest.raises(ValueError, match=f"bytes of shared memory; {target.name} has {target.shared_bytes}"):
        codegen.compile_kernel(kernel(target.shared_bytes // 4 + 1))
