"""On a GPU, `from_pretrained` gives the gated norms a kernel from the hub. A patched layer still fuses them."""

import copy
import functools
import types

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


class Qwen3_5GatedDeltaNet(nn.Module):
    def forward(self, hidden_states, cache_params=None, attention_mask=None, **kwargs):
        return -type(self).forward(self, hidden_states, cache_params, attention_mask, **kwargs)


@pytest.fixture(autouse=True)
def _fresh_and_offline(monkeypatch):
    def load(repo):
        if repo.layer_name not in globals():
            raise FileNotFoundError
        return globals()[repo.layer_name]

    torch.compiler.reset()
    monkeypatch.setattr(kernels.LayerRepository, "load", load)
    monkeypatch.setattr(f"{kernels.LayerRepository.__module__}._CACHED_LAYER", {})


def with_hub_kernels(model):
    """Intel's GPUs have the same norm as NVIDIA's, and choosing it asks nothing of a device."""
    options = {"mode": kernels.Mode.INFERENCE, "use_fallback": kernels.KernelizeFallback.ALL}
    return kernels.kernelize(model, device="xpu", **options)


def compiled(layer):
    return torch.compile(layer, fullgraph=True, backend="eager")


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


def test_it_is_fused_after_train_has_chosen_the_kernels_again(hardware):
    ours, theirs = (small_model("qwen3_5", hardware.device).train() for _ in range(2))
    ours._kernels_device = torch.device("xpu")  # What `from_pretrained` keeps of a `device_map`.
    dw.patch(ours.eval()).set_use_kernels(True)
    assert "forward" in vars(linear_layers(ours.train())[0].norm)
    for model in (ours, theirs):
        linear_layers(model)[0](torch.ones(2, 5, 32, device=hardware.device).cumsum(1).sin()).sum().backward()
    close(*(linear_layers(model)[0].norm.weight.grad for model in (ours, theirs)), 1e-3)


def test_it_is_fused_in_one_graph_until_the_user_wraps_it():
    want, model = output(small_model("qwen3_5")), with_hub_kernels(dw.patch(small_model("qwen3_5")))
    close(output(model, compiled), want)
    forward = (norm := linear_layers(model)[0].norm).forward
    norm.forward = functools.wraps(forward)(lambda x, gate: 2 * forward(x, gate))
    close(output(model), -2 * want)
    close(output(model, compiled), -2 * want)


@pytest.mark.parametrize(
    ("name", "source"), [("someone/norms", {"version": 1}), ("kernels-community/fla", {"revision": "a-branch"})]
)
def test_one_from_another_repository_or_a_branch_runs(name, source):
    want, model = output(small_model("qwen3_5")), dw.patch(small_model("qwen3_5"))
    repo = kernels.LayerRepository(name, layer_name="FusedRMSNormGated", **source)
    with kernels.use_kernel_mapping({"RMSNormGated": {"xpu": repo}}, inherit_mapping=False):
        close(output(with_hub_kernels(model)), -want)


def test_one_for_the_whole_layer_runs_and_the_warning_says_how_to_do_without():
    """As `from_pretrained` gives Qwen3.5 on sm_121 and gfx1151."""
    want, model = output(small_model("qwen3_5")), small_model("qwen3_5")
    repo = kernels.LayerRepository("someone/gdn", layer_name="Qwen3_5GatedDeltaNet", version=1)
    with kernels.use_kernel_mapping({"Qwen3_5GatedDeltaNet": {"xpu": repo}}, inherit_mapping=False):
        with_hub_kernels(model)
    with pytest.warns(UserWarning, match="from the hub.*use_kernels=False"):
        close(output(dw.patch(model)), -want)
    model.use_kernels = False
    assert set(dw.patch_status(model).values()) == {None}
    close(output(model), want)


def take_anothers(norms, monkeypatch):
    norms[0].forward = norms[1].forward


def take_a_namesakes(norms, monkeypatch):
    def forward(self, hidden_states, gate=None):
        return gate * hidden_states

    forward.__code__ = forward.__code__.replace(co_qualname="FusedRMSNormGated.forward")
    norms[0].forward = types.MethodType(forward, norms[0])


def name_a_local_copy(norms, monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", "kernels-community/fla=edited")


@pytest.mark.parametrize("change", [take_anothers, take_a_namesakes, name_a_local_copy])
def test_a_forward_that_only_looks_like_the_default_runs(monkeypatch, change):
    model = with_hub_kernels(small_model("qwen3_5"))
    change([layer.norm for layer in linear_layers(model)], monkeypatch)
    want = output(model)
    close(output(dw.patch(model)), want)
    close(output(model, compiled), want)
