"""The backward pass on matrix instructions, which 16-bit inputs take on a GPU."""

import dataclasses
import math

import pytest
import torch

import deltawave as dw
from deltawave.compiler.targets import GPU_TARGETS
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.runtime.devices import running_on
from deltawave.runtime.simulator import SimulatorRuntime

from support.layers import BF16, F16, all_same_bits, indices
from support.training import check_gradients, gradients, leaves, make_training

KINDS = ["gdn", "kda"]
FUSED = {"conv": 4, "norm": "silu"}
BY_TOKEN = "q", "k", "v", "a", "b"


def plain(backend, kind, edges, tokens=None, **layer):
    """All such calls of a kind share their kernels."""
    layer = {"inputs": BF16, "gate": "ready", "heads": (1, 1), "dims": (32, 16)} | layer
    return make_training(backend, tokens or edges[-1], edges=edges, kind=kind, **layer)


def one_key(backend, kind, beta, tokens):
    call = plain(backend, kind, [0, tokens])
    return call | {"k": call["k"][:, :1].repeat(1, tokens, 1, 1), "a": call["a"] * 1e-4, "b": beta - 0.01 * call["b"]}


def errors(call):
    got, want = gradients(call), gradients(call, dw.reference.gated_delta_rule, torch.Tensor.double)
    return {name: ((got[name] - x).norm() / x.norm()).item() for name, x in want.items()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_rows_of_any_length(gpu_backend, kind):
    """Empty, of one chunk, of one stretch and past it; with tokens of no row around them, which hold NaN."""
    edges = [2, 2, 5, 5 + STRETCH, 2 * STRETCH + 22]
    call = plain(gpu_backend, kind, edges, edges[-1] + 2)
    want = check_gradients(call)
    for name in BY_TOKEN:
        call[name][:, :2] = call[name][:, -2:] = math.nan
    assert all_same_bits(gradients(call).values(), want.values())
    assert all(not want[name][:, :2].any() and not want[name][:, -2:].any() for name in BY_TOKEN)


LAYERS = {
    "gdn grouped f16": ("sm_90", {"heads": (1, 3), "dims": (72, 40), "inputs": F16}),
    "kda grouped": ("gfx950", {"kind": "kda", "heads": (1, 2), "dims": (72, 40), "inputs": BF16, "gate": "bounded"}),
    "gdn fused": ("sm_89", {"heads": (2, 4), "dims": (128, 16), "inputs": BF16, **FUSED}),
    "kda fused f16": ("sm_90", {"kind": "kda", "heads": (2, 2), "inputs": F16, "conv": 2, "norm": "sigmoid"}),
    "gdn conv": ("gfx942", {"heads": (1, 2), "dims": (128, 8), "inputs": BF16, "conv": 3, "resumes": False}),
}
"""Each with a target to simulate. sm_89 and gfx942 lack the shared memory for the whole of a stretch."""


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.slow
def test_layers_in_the_simulator(layer):
    with running_on(runtime := SimulatorRuntime(GPU_TARGETS[LAYERS[layer][0]])):
        runtime.compiles_ahead = False
        check_gradients(make_training(runtime, STRETCH + 6, **LAYERS[layer][1]))


@pytest.mark.parametrize(
    ("arch", "kind", "heads", "value_dim"),
    [("sm_90", "gdn", (1, 2), 136), ("sm_90", "kda", (2, 2), 72), ("gfx942", "gdn", (2, 2), 72)],
)
@pytest.mark.slow
def test_a_workgroup_takes_one_head_after_another(arch, kind, heads, value_dim, monkeypatch):
    """Each sends for the next one's first stage, unless a stretch without tokens lies between them."""
    monkeypatch.setattr(SimulatorRuntime, "processors", 1)
    with running_on(runtime := SimulatorRuntime(GPU_TARGETS[arch])):
        runtime.compiles_ahead = False
        check_gradients(plain(runtime, kind, [0, 3, 3, 8, 12], heads=heads, dims=(72, value_dim)))


@pytest.mark.parametrize("layer", LAYERS)
def test_layers(cuda, layer):
    check_gradients(make_training(cuda, 2 * STRETCH + 6, rows=2, **LAYERS[layer][1] | {"heads": (4, 12)}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1e-5, 1.0, 30.0])
@pytest.mark.grid
def test_decays(gpu_backend, kind, scale):
    call = plain(gpu_backend, kind, [0, STRETCH + 20])
    call["a"] = call["a"].float() * scale
    call["a"][:, 5::37] = -math.inf
    assert not check_gradients(call | {"a": call["a"].to(BF16)})["a"][:, 5::37].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_a_steep_decay_among_slow_ones_has_a_gradient_as_precise_as_theirs(gpu_backend, kind):
    call = plain(gpu_backend, kind, [0, STRETCH + 20])
    call["a"] *= 1e-3
    call["a"][:, 3::13] = -20.0
    got, want = (
        x["a"][:, 3::13] for x in (gradients(call), gradients(call, dw.reference.gated_delta_rule, torch.Tensor.double))
    )
    assert (got - want).norm() < 1e-2 * want.norm()


@pytest.mark.parametrize("beta", [0.99, 1.99])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_one_key(gpu_backend, kind, beta):
    """Each write replaces the last, so the decays hardly matter, and their gradient is a small difference."""
    found = errors(one_key(gpu_backend, kind, beta, 256 if gpu_backend.takes_spans else 1024))
    assert max(found[name] for name in "qkvb") < 1e-2


def test_without_the_low_half_of_the_states_gradient_one_key_would_be_wrong(simulator, monkeypatch):
    monkeypatch.setattr("deltawave.kernels.backward.matrix.scans._MAX_CANCELLATION", 1e6)
    call = plain(simulator, "gdn", [0, 640], dims=(16, 8))  # No other test traces it.
    call |= {"k": call["k"][:, :1].repeat(1, 640, 1, 1), "a": call["a"] * 1e-4, "b": 1 - 0.01 * call["b"]}
    assert errors(call)["v"] > 1e-2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_a_beta_of_zero_has_a_gradient(gpu_backend, kind):
    call = plain(gpu_backend, kind, [0, 40])
    call["b"][:, ::2] = 0
    found = check_gradients(call)
    assert found["b"][:, ::2].all()
    assert not found["v"][:, ::2].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_a_nan_stays_in_its_row(gpu_backend, kind):
    call = plain(gpu_backend, kind, [0, 20, 40])
    want = gradients(call)
    call["k"][0, 20] = math.nan
    found = gradients(call)
    assert all(torch.equal(found[name][:, :20], want[name][:, :20]) for name in BY_TOKEN)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("log_rate", "mean", "spread"), [(3.0, 0.5, 0.1), (-9.0, 0.0, 1.0), (9.0, -12.0, 4.0), (95.0, -96.0, 0.1)]
)
def test_the_whole_layer_at_any_decay(cuda, kind, log_rate, mean, spread):
    call = make_training(cuda, 300, edges=[0, 90, 300], kind=kind, heads=(8, 16), dims=(128, 128), inputs=BF16, **FUSED)
    call["gate"].A_log.fill_(log_rate), call["gate"].dt_bias.fill_(mean)
    check_gradients(call | {"a": spread * call["a"]})


def test_beta_up_to_two_in_the_whole_layer(cuda):
    call = make_training(cuda, 200, heads=(8, 16), dims=(96, 192), inputs=BF16, **FUSED)
    check_gradients(call | {"gate": dataclasses.replace(call["gate"], beta_scale=2.0), "scale": 3.0})


def test_more_stretches_than_a_workgroup_locates_at_once(cuda):
    """Against f32 inputs, which take the other schedule."""
    edges = indices(cuda, [0, *range(1, 9000, 2), 40_000])
    call = plain(cuda, "gdn", [0, 40_000], heads=(4, 4), resumes=False) | {"cu_seqlens": edges}
    got, want = gradients(call), gradients(call, convert=torch.Tensor.float)
    assert all((got[name] - x).norm() < 1e-2 * x.norm() for name, x in want.items())


@pytest.mark.parametrize("kind", KINDS)
def test_rows_of_any_length_in_the_whole_layer(cuda, kind):
    edges = [2, 2, 3, 5, 21, 150, 150, 400]
    call = make_training(cuda, 403, edges=edges, kind=kind, heads=(8, 16), dims=(128, 128), inputs=BF16, **FUSED)
    want = check_gradients(call)
    for x in (*(call[name] for name in BY_TOKEN), call["norm"].z):
        x[:, :2] = x[:, -3:] = math.nan
    assert all_same_bits(gradients(call).values(), want.values())


@pytest.mark.parametrize("edges", [[0], [0, 0], [3, 3, 3]])
def test_no_token_in_any_row(cuda, edges):
    found = gradients(call := plain(cuda, "gdn", edges, 4))
    assert torch.equal(found.pop("final_state"), call["initial_state"])
    assert found.pop("initial_state").any() == (len(edges) > 1)
    assert not any(x.any() for x in found.values())


def test_an_output_gradient_that_is_not_dense(cuda):
    call = plain(cuda, "gdn", [0, 90, 200])
    results = [], []
    for found, module, convert in zip(results, (dw, dw.reference), (torch.clone, torch.Tensor.double), strict=True):
        given, inputs = leaves(call, convert)
        found += torch.autograd.grad(module.gated_delta_rule(**given)[0].sum(), list(inputs.values()))
    assert all((x - y).norm() < 1e-2 * y.norm() for x, y in zip(*results, strict=True))


def test_offsets_past_32_bits(cuda):
    call = make_training(cuda, 70, rows=2, inputs=BF16, gate="ready")
    far = torch.empty((1 << 31) + call["v"].numel(), dtype=BF16, device=cuda.device)
    v = far.as_strided(call["v"].shape, (1 << 31, *call["v"].stride()[1:])).copy_(call["v"])
    assert all_same_bits(gradients(call | {"v": v}).values(), gradients(call).values())
