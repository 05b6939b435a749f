"""A compiled step of one row takes the narrow projections as sums, unless their user has changed them."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize

import deltawave as dw

from support.models import close, small_model


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class ClampedLinears(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result.clamp(max=0.1) if function is torch.nn.functional.linear else result


def biased(module):
    module.bias = torch.nn.Parameter(torch.ones(module.out_features))


CHANGES = {
    "hooked": lambda module: module.register_forward_hook(lambda module, args, out: out + 1),
    "parametrised": lambda module: parametrize.register_parametrization(module, "weight", Doubled()),
    "biased": biased,
    "class patched": lambda module: mock.patch.object(
        torch.nn.Linear, "forward", lambda self, x: 2 * x @ self.weight.T
    ),
    "mode": lambda module: ClampedLinears(),
    "autocast": lambda module: torch.autocast("cpu"),
}


@torch.no_grad()
def sums_in_a_step(layer, rows):
    x, graphs = torch.randn(rows, 1, 32), []
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    close(compiled(x), layer(x))
    return sum(node.target == "sum" for node in graphs[0].graph.nodes)


def layer_of(family):
    model = dw.patch(small_model(family))
    return model.get_submodule(next(iter(dw.patch_status(model))))


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_only_one_row_takes_sums(cpu, family):
    assert sums_in_a_step(layer_of(family), rows=1) >= 2
    assert sums_in_a_step(layer_of(family), rows=2) == 0


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_projection_is_called(cpu, change):
    layer = layer_of("qwen3_5")
    result = CHANGES[change](layer.in_proj_b)
    with result if hasattr(result, "__exit__") else contextlib.nullcontext():
        assert sums_in_a_step(layer, rows=1) <= 3  # Of its four.
