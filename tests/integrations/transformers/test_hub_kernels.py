"""On a GPU, `from_pretrained` gives the gated norms a kernel from the hub. A patched layer still fuses them."""

import copy
import functools

import pytest
import torch
from torch import nn

import deltawave as dw

from support.models import DISTINCT, VERSION, close, linear_layers, small_model

kernels = pytest.importorskip("kernels")
pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.skipif(VERSION < (5, 27), reason="they are not the default")]


class FusedRMSNormGated(nn.Module):
    """In place of the download. Its sign shows whether it ran."""

    def forward(self, hidden_states, gate=None):
        return -type(self).forward(self, hidden_states, gate)


@pytest.fixture(autouse=True)
def _no_download(monkeypatch):
    def load(repo):
        if repo.layer_name != "FusedRMSNormGated":
            raise FileNotFoundError
        return FusedRMSNormGated

    monkeypatch.setattr(kernels.LayerRepository, "load", load)
    monkeypatch.setattr(f"{kernels.LayerRepository.__module__}._CACHED_LAYER", {})


def with_hub_kernels(model):
    """Intel's GPUs have the same norm as NVIDIA's, and choosing it asks nothing of a device."""
    options = {"mode": kernels.Mode.INFERENCE, "use_fallback": kernels.KernelizeFallback.ALL}
    return kernels.kernelize(model, device="xpu", **options)


@torch.no_grad()
def output(model, run=lambda layer: layer):
    return run(linear_layers(model)[0])(torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("family", DISTINCT)
def test_the_default_one_is_fused(family):
    want, model = output(small_model(family)), with_hub_kernels(small_model(family))
    close(output(model), -want)
    close(output(dw.patch(model)), want)
    close(output(copy.deepcopy(model)), want)
    close(output(dw.unpatch(model)), -want)


def test_it_is_fused_in_one_graph_until_the_user_wraps_it():
    want, model = output(small_model("qwen3_5")), with_hub_kernels(dw.patch(small_model("qwen3_5")))
    compiled = functools.partial(torch.compile, fullgraph=True, backend="eager")
    close(output(model, compiled), want)
    forward = (norm := linear_layers(model)[0].norm).forward
    norm.forward = functools.wraps(forward)(lambda x, gate: 2 * forward(x, gate))
    close(output(model), -2 * want)
    close(output(model, compiled), -2 * want)


def test_one_from_another_repository_runs():
    want, model = output(small_model("qwen3_5")), dw.patch(small_model("qwen3_5"))
    repo = kernels.LayerRepository("someone/norms", layer_name="FusedRMSNormGated", version=1)
    with kernels.use_kernel_mapping({"RMSNormGated": {"xpu": repo}}, inherit_mapping=False):
        close(output(with_hub_kernels(model)), -want)
