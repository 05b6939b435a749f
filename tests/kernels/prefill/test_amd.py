"""The chunked kernel on each of AMD's matrix units: its results in the simulator, and the code that LLVM makes."""

import itertools
import re
from collections import Counter

import pytest
import torch

from deltawave.compiler import code_object
from deltawave.compiler.codegen import compile_kernel
from deltawave.compiler.ir import BF16, F16, F32
from deltawave.compiler.isa.table import known_targets
from deltawave.compiler.targets import AMD_TARGETS
from deltawave.dispatch.choose import plan_for
from deltawave.kernels.layer.request import Request
from deltawave.kernels.prefill.family import PREFILL
from deltawave.runtime.devices import running_on, simulator_of

from support.backends import WAVE64
from support.kernels import kernels_for, signature_of
from support.layers import check_prefill, make_prompts

LAYERS = {
    "gdn": ("gdn", {}),
    "gdn-conv": ("gdn", {"conv": 4}),
    "gdn-fused": ("gdn", {"conv": 4, "norm": "silu"}),
    "gdn-f16": ("gdn", {"inputs": torch.float16}),
    "kda": ("kda", {}),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "gfx1201"])  # Every other test of prefill runs gfx950.
@pytest.mark.grid
def test_results(arch, layer):
    """The second call's writes are strong, so its heads are redone with split operands."""
    kind, options = LAYERS[layer]
    with running_on(runtime := simulator_of(AMD_TARGETS[arch])):
        call = make_prompts(runtime, [0, 38, 43], 43, kind, heads=(1, 1), dims=(40, 24), gate="ready", **options)
        call["config"] = "np2_rt1_bpv1+fused" if "norm" in options else "np1_rt1_bpv1" if "conv" in options else None
        check_prefill(call)
        check_prefill(call | {"b": call["b"] * 2})


def chunked(kind, target, fused, inputs=BF16):
    request = Request(kind, 16, 32, 128, 128, F32, conv=fused, norm=fused)
    kernels = kernels_for(request, target, family=PREFILL, inputs=inputs)
    return next(kernel for kernel in kernels if kernel.name.endswith("_single"))


def opcodes(assembly, pattern):
    return Counter(re.findall(rf"^\t({pattern})\s", assembly.decode(), re.MULTILINE))


@pytest.mark.parametrize(("kind", "fused"), [("gdn", True), ("kda", False)])
def test_gfx950_has_only_the_deep_mfma_and_reads_keys_transposed(kind, fused):
    assembly = compile_kernel(chunked(kind, WAVE64, fused), assembly=True)
    assert {name.split("_")[3] for name in opcodes(assembly, r"v_mfma\w+")} == {"16x16x32"}
    assert opcodes(assembly, r"ds_read_u16\w*|ds_read_b64_tr_b16") == {"ds_read_b64_tr_b16": 16}
    assert fused or b".sgpr_spill_count: 0\n" in assembly


def test_two_workgroups_of_gdn_share_a_cu_of_gfx950():
    kernel = chunked("gdn", WAVE64, fused=False)
    used = code_object.resources(compile_kernel(kernel))
    waves_per_simd = 512 // (-(-used["vgprs"] // 8) * 8)
    assert used["scratch_bytes"] == 0
    assert 2 * used["lds_bytes"] <= 160 << 10
    assert 2 * kernel.threads // 64 <= 4 * waves_per_simd


@pytest.mark.parametrize(("kind", "arch", "inputs"), [("kda", "gfx11-generic", F16), ("gdn", "gfx1201", BF16)])
def test_rdna_multiplies_with_wmma(kind, arch, inputs):
    assembly = compile_kernel(chunked(kind, AMD_TARGETS[arch], inputs is BF16, inputs), assembly=True)
    assert opcodes(assembly, r"v_wmma\w+")["v_wmma_f32_16x16x16_bf16"] >= 36
    assert b".private_segment_fixed_size: 0\n" in assembly
    assert code_object.assemble(assembly, AMD_TARGETS[arch]).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("arch", "kind"), list(zip([x.name for x in known_targets()], itertools.cycle(["gdn", "kda"])))
)
@pytest.mark.slow
def test_no_default_takes_scratch(arch, kind):
    """Of every size of call, with the kernel that redoes heads. The kinds take turns."""
    signature = signature_of(Request(kind, 4, 8, 128, 128, F32, conv=True, norm=True), PREFILL)
    plan = plan_for(PREFILL, signature, AMD_TARGETS[arch], None, dense=True, processors=256)
    for kernel in {launch.kernel for variant in plan.variants.values() for launch in variant().launches}:
        assert b".private_segment_fixed_size: 0\n" in compile_kernel(kernel, assembly=True)
