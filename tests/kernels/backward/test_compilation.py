"""What the backward pass compiles, and what it takes of a GPU."""

import pytest
import torch

from deltawave.compiler import codegen
from deltawave.compiler.targets import GPU_TARGETS
from deltawave.export.resources import resources
from deltawave.runtime.devices import running_on

from support.backends import fresh
from support.kernels import needs_ptxas
from support.layers import BF16, F32
from support.training import gradients, kernels_of_a_step, make_training


@pytest.mark.parametrize("inputs", [F32, BF16], ids=str)
@pytest.mark.grid
def test_no_length_or_batch_size_compiles_again(hardware, inputs, monkeypatch):
    # A GPU's backward pass would otherwise run in another thread, and so on another runtime.
    with running_on(runtime := fresh(hardware)), torch.autograd.set_multithreading_enabled(False):
        gradients(make_training(runtime, 20, rows=2, inputs=inputs, conv=4, norm="silu"))
        monkeypatch.setattr(runtime, "_load", lambda kernel: pytest.fail(f"{kernel.name} was compiled"))
        for rows, tokens in ((1, 1), (5, 300), (1, 17), (70, 3)):
            gradients(make_training(runtime, tokens, rows, inputs=inputs, conv=4, norm="silu"))


def backward_kernels(arch, monkeypatch, **layer):
    kernels = kernels_of_a_step(GPU_TARGETS[arch], monkeypatch, conv=4, norm="silu", **layer)
    return [kernel for kernel in kernels if "backward" in kernel.name]


@pytest.mark.parametrize("arch", [pytest.param("sm_90", marks=needs_ptxas), "gfx950", "gfx1201"])
@pytest.mark.slow
def test_the_general_schedule_does_not_spill(arch, monkeypatch):
    kernels = backward_kernels(arch, monkeypatch, kind="kda")
    assert [resources(kernel)["scratch_bytes"] for kernel in kernels] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("arch", "kind"),
    [
        *(pytest.param(*x, marks=needs_ptxas) for x in (("sm_90", "gdn"), ("sm_90", "kda"), ("sm_120", "gdn"))),
        ("gfx950", "kda"),
        ("gfx942", "gdn"),
    ],
)
@pytest.mark.slow
def test_the_matrix_schedule_spills_little(arch, kind, monkeypatch):
    """The stretch kernel's accumulators take over half of a lane's registers."""
    kernels = backward_kernels(arch, monkeypatch, kind=kind, heads=(16, 32) if kind == "gdn" else (32, 32), inputs=BF16)
    spilled = {kernel.name: resources(kernel)["scratch_bytes"] for kernel in kernels}
    assert f"{kind}_backward_stretch" in spilled
    assert max(spilled.values()) <= (64 if arch == "sm_90" else 320), spilled


@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
@pytest.mark.slow
def test_the_longest_kernel_compiles_to_the_same_code_in_another_process(arch, monkeypatch):
    kernel = max(backward_kernels(arch, monkeypatch, kind="kda", inputs=BF16), key=lambda kernel: len(kernel.text))
    assert kernel.arguments.size  # A launch has cached this, and it cannot be pickled.
    assert codegen._in_another_process(kernel, True) == codegen.compile_kernel(kernel, assembly=True)


@pytest.mark.parametrize("kind", ["gdn", "kda"])
@pytest.mark.slow
def test_two_workgroups_of_small_heads_share_a_processor(kind, monkeypatch):
    kernels = backward_kernels("sm_90", monkeypatch, kind=kind, heads=(32, 32), dims=(64, 128), inputs=BF16)
    (stretch,) = (kernel for kernel in kernels if "stretch" in kernel.name)
    assert 2 * stretch.shared_bytes <= GPU_TARGETS["sm_90"].shared_bytes
