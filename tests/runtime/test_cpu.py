"""Threads, and processors other than this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import deltawave as dw
from deltawave.compiler.codegen import compile_kernel, host_target
from deltawave.compiler.targets import cpu_target
from deltawave.kernels.decode.cpu.kernel import decode_kernel
from deltawave.runtime.cpu import CpuRuntime
from deltawave.runtime.devices import running_on
from deltawave.runtime.openmp import find_parallel

from support.kernels import signature_of_call
from support.layers import BF16, F16, F32, all_same_bits, by_column, check, make_call, run_on_a_copy

X86 = "x86_64-unknown-linux-gnu"
OLDER = {"sse2": ("x86-64", {}), "avx2": ("haswell", {"avx2": True, "f16c": True})}


def runtime_of(target=None):
    runtime = CpuRuntime(target)
    runtime.compiles_ahead = False
    return runtime


@pytest.mark.skipif(find_parallel() is None, reason="this PyTorch has no OpenMP")
def test_pytorch_sets_the_thread_count_which_changes_no_bit(request):
    runtime, teams = runtime_of(), []
    parallel = runtime.parallel
    runtime.parallel = lambda *arguments: teams.append(arguments[2]) or parallel(*arguments)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    with running_on(runtime):
        call = make_call(runtime, rows=37, conv=4, norm="silu")
        alone = run_on_a_copy(call)
        for threads in (2, 5):
            torch.set_num_threads(threads)
            assert all_same_bits(run_on_a_copy(call), alone)
        runtime.parallel = None
        check(make_call(runtime, rows=36, conv=4, norm="silu"))
    assert teams == [2, 5]


@pytest.mark.skipif("+avx2" not in host_target().llvm_features, reason="it runs x86 code up to AVX2")
@pytest.mark.parametrize("layout", [torch.clone, by_column])
@pytest.mark.parametrize(("chip", "state"), [("sse2", BF16), ("avx2", BF16), ("avx2", F16), ("avx2", F32)])
def test_narrower_vectors(chip, state, layout):
    with running_on(runtime := runtime_of(cpu_target(X86, *OLDER[chip]))):
        call = make_call(runtime, "kda", dims=(96, 40), inputs=BF16, state=state, conv=4, norm="silu")
        check(call | {"state": layout(call["state"])})


@pytest.mark.parametrize("callers_flush", [False, True])
def test_kernels_set_their_own_floating_point_mode_and_give_the_callers_back(cpu, request, callers_flush):
    tiny, call = torch.full((32,), 2.0**-130), make_call(cpu, gate="ready", tokens=(3,))
    call["state"].fill_(1e-30), call["a"].fill_(-7), call["b"].zero_()
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    torch.set_flush_denormal(callers_flush)
    dw.prefill(**call)
    through_mx = dw.mx.dequantize(dw.mx.quantize(tiny, "e4m3"))
    assert bool((tiny * 2).view(torch.int32).any()) != callers_flush
    assert not call["state"][call["write_indices"]].view(torch.int32).any()  # Exactly, it would be 8e-40.
    assert all_same_bits([through_mx], [tiny])


def test_f16_without_its_instructions_is_refused():
    with running_on(runtime := runtime_of(cpu_target(X86, *OLDER["sse2"]))), pytest.raises(TypeError, match="F16C"):
        dw.decode(**make_call(runtime, state=F16))


def test_the_kernel_compiles_for_aarch64(cpu):
    signature = signature_of_call(make_call(cpu, inputs=F16, state=BF16, conv=4, norm="silu"))
    target = cpu_target("aarch64-unknown-linux-gnu", "neoverse-n1", {})
    assembly = compile_kernel(decode_kernel(signature, target), assembly=True).decode()
    assert "fmla" in assembly
    assert assembly.count("msr\tFPCR") == 2
    assert "\tbl\t" not in assembly  # It calls no library.


def test_an_unknown_architecture_is_refused():
    with pytest.raises(ValueError, match=r"riscv64.*x86-64 or AArch64"):
        cpu_target("riscv64-unknown-linux-gnu", "generic", {})


PRELOADED = """
import ctypes, os, torch, deltawave as dw
x = torch.ones(64, 4, 64)
call = x, x, x, -x[..., 0], x[..., 0], torch.ones(64, 4, 64, 64)
torch.set_num_threads(1)
dw.decode(*call)  # Compiling starts threads of its own, which stay listed for a moment after they are joined.
torch.set_num_threads(2)
(torch.ones(1 << 20) + 1).sum()
threads = {*os.listdir("/proc/self/task")}
dw.decode(*call)
print(len({*os.listdir("/proc/self/task")} - threads), hasattr(ctypes.CDLL(None), "__kmpc_fork_call"))
"""


def test_with_intels_openmp_preloaded_there_is_no_second_pool():
    if not (library := Path(sys.prefix, "lib", "libiomp5.so")).exists():
        pytest.skip("intel-openmp is not installed")
    environment = os.environ | {"LD_PRELOAD": str(library)}
    result = subprocess.run([sys.executable, "-c", PRELOADED], env=environment, capture_output=True, text=True)
    assert result.stdout == "0 True\n", result.stderr
