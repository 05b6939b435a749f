"""Every gradient against float64 autograd of the token recurrence."""

import dataclasses
import math

import pytest
import torch

import deltawave as dw
from deltawave.kernels.backward.general.scratch import SEGMENT
from deltawave.runtime.devices import running_on

from support.backends import fresh
from support.kernels import watch_launches
from support.layers import BF16, F16, all_same_bits, indices, padded
from support.training import check_gradients, gradients, make_training

FUSED = {"conv": 4, "norm": "silu"}
LAYERS = {
    "gdn ready": {"gate": "ready", "heads": (2, 2), "resumes": False},
    "gdn fused bf16": {**FUSED, "inputs": BF16, "weights": BF16, "bias": False, "resumes": False},
    "kda bounded f16": {"kind": "kda", "gate": "bounded", "inputs": F16, "state": BF16, "conv": 2, "norm": "sigmoid"},
    "kda grouped": {"kind": "kda", "heads": (2, 6), "dims": (8, 136)},
}
DECAYS = {
    "steep": (3.0, 0.5, 0.1),
    "slow": (-9.0, 0.0, 1.0),
    "some tokens forget everything": (9.0, -12.0, 4.0),
    "the rate overflows": (95.0, -96.0, 0.1),
}
"""`A_log`, `dt_bias` and the spread of `a`."""


def packed(backend, edges, tokens=None, **layer):
    """All such calls share their kernels."""
    return make_training(backend, tokens or edges[-1], edges=edges, **FUSED, **layer)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.grid
def test_layers(backend, layer):
    check_gradients(make_training(backend, 19, rows=1 + (not backend.takes_spans), **LAYERS[layer]))


@pytest.mark.grid
def test_rows_of_any_length(backend):
    """Empty, shorter than the conv, and across a checkpoint; with tokens of no row around them, which hold NaN."""
    edges = [2, 2, 3, 5, SEGMENT + 7] + [2 * SEGMENT + 7, 5 * SEGMENT] * (not backend.takes_spans)
    call = packed(backend, edges, edges[-1] + 2, heads=(1, 1 if backend.takes_spans else 2))
    want = check_gradients(call)
    for x in (*(call[name] for name in "qkvab"), call["norm"].z):
        x[:, :2] = x[:, -2:] = math.nan
    assert all_same_bits(gradients(call).values(), want.values())


@pytest.mark.parametrize("edges", [[0], [0, 0], [3, 3, 3]])
def test_no_token_in_any_row(hardware, edges):
    call = packed(hardware, edges, 4)
    found = gradients(call)
    assert torch.equal(found.pop("final_state"), call["initial_state"])
    assert found.pop("initial_state").any() == (len(edges) > 1)
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize("dims", [(128, 128), (96, 192), pytest.param((512, 504), marks=pytest.mark.slow)])
def test_head_sizes(hardware, dims):
    check_gradients(make_training(hardware, 20, heads=(1, 1), dims=dims, kind="kda", norm="silu"))


@pytest.mark.parametrize("kind", ["gdn", "kda"])
@pytest.mark.parametrize("decays", DECAYS)
def test_decays(hardware, kind, decays):
    call, (log_rate, mean, spread) = packed(hardware, [0, 70], kind=kind), DECAYS[decays]
    call["gate"].A_log.fill_(log_rate), call["gate"].dt_bias.fill_(mean)
    check_gradients(call | {"a": spread * call["a"]})


def test_a_decay_of_nothing(hardware):
    call = make_training(hardware, 40, rows=2, **LAYERS["gdn ready"])
    call["a"][:, 5::9] = -math.inf
    assert not check_gradients(call)["a"][:, 5::9].any()


@pytest.mark.parametrize("kind", ["gdn", "kda"])
@pytest.mark.parametrize("g", [-2.9e-8, -1.5e-7, -3.01e-6])
def test_a_slow_decay_does_not_drift(hardware, kind, g):
    """Nothing is written, so the state only decays. The rounding of exp(g) would add up over the row."""
    tokens = 1 << 15
    x = torch.ones(1, tokens, 1, 8, device=hardware.device)
    a, state = (g * (x if kind == "kda" else x[..., 0])).requires_grad_(), x.new_ones(1, 1, 8, 8).requires_grad_()
    _, final_state = dw.gated_delta_rule(x, x, x, a, 0 * x[..., 0], state)
    d_a, d_state = torch.autograd.grad(final_state.sum(), (a, state))
    for found in (d_a.reshape(tokens, -1).sum(1) / 64, d_state):
        assert (found / math.exp(tokens * g) - 1).abs().max() < 1e-4


def test_repeated_keys_that_are_written_twice_over(hardware):
    call = make_training(hardware, 100, rows=2, **LAYERS["gdn ready"])
    check_gradients(call | {"k": call["k"][:, :1].repeat(1, 100, 1, 1), "a": call["a"] / 100, "b": 2 * call["b"]})


def test_a_value_that_the_state_nearly_has(backend):
    """Rounded to 16 bits, the state's 4098 would equal v, and beta would get no gradient."""
    key = torch.eye(8, dtype=BF16, device=backend.device)[:1, None, None]
    state, beta = 4098 * key.float().mT * key, key.new_full((1, 1, 1), 0.5).requires_grad_()
    out, _ = dw.gated_delta_rule(key, key, 4096 * key, 0 * beta.detach(), beta, state, scale=1.0, l2norm=False)
    assert torch.autograd.grad(out.sum(), beta)[0].item() == -2


@pytest.mark.parametrize("result", [0, 1])
def test_a_loss_of_one_result_whose_gradient_is_not_dense(hardware, result):
    def doubled(function):
        def call(**arguments):
            x = function(**arguments)[result]
            return x.sum(1), x.mT.sum()

        return call

    call = packed(hardware, [0, 9, 30])
    got, want = (gradients(call, doubled(x.gated_delta_rule)) for x in (dw, dw.reference))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * want["v"].abs().max(), check_dtype=False)


def test_views_of_a_projection(hardware):
    """As Qwen3-Next groups them, and with channels that are not adjacent."""
    call = packed(hardware, [0, 9, 30], heads=(2, 4))
    views = {name: padded(call[name], before=8).unflatten(2, (2, 2)) for name in "vab"}
    views["q"] = padded(call["q"], step=2)
    check_gradients(call | views | {"initial_state": call["initial_state"].mT.contiguous().mT})


def test_a_row_has_the_same_bits_alone_and_with_any_threads(cpu, monkeypatch):
    call = packed(cpu, [0, 150, 200])
    together, alone = gradients(call), gradients(call | {"cu_seqlens": indices(cpu, [0, 150, 150])})
    assert all(torch.equal(together[name][:, :150], alone[name][:, :150]) for name in "qkvab")
    torch.set_num_threads(3)
    try:
        assert all_same_bits(gradients(call).values(), together.values())
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    "layer",
    [{"rows": 2}, {"edges": [1, 3, 3, 2 * SEGMENT + 4, 2 * SEGMENT + 9], "kind": "kda", **FUSED}],
    ids=["batch", "packed"],
)
def test_few_threads_reuse_their_checkpoints_for_the_same_bits(cpu, monkeypatch, request, layer):
    call, found = make_training(cpu, 2 * SEGMENT + 9, heads=(4, 8), dims=(64, 24), **layer), []
    request.addfinalizer(lambda: torch.set_num_threads(1))
    launches = watch_launches(runtime := fresh(cpu), monkeypatch)
    for threads in (3, 2):
        torch.set_num_threads(threads)
        with running_on(runtime):
            found.append(check_gradients(call).values())
        assert keeps_residuals(launches) == (threads == 2)
    assert all_same_bits(*found)


@pytest.mark.slow
def test_a_gpu_with_far_more_heads_than_processors_reuses_them_too(simulator, monkeypatch):
    monkeypatch.setattr(type(simulator), "processors", 1)
    launches = watch_launches(runtime := fresh(simulator), monkeypatch)
    runtime.compiles_ahead = False
    with running_on(runtime):
        check_gradients(make_training(runtime, SEGMENT + 1, heads=(3, 3), dims=(64, 8)))
    assert keeps_residuals(launches)


def keeps_residuals(launches):
    return any(buffer.name == "residuals" for kernel, _ in launches for buffer in kernel.buffers)


def test_a_nan_stays_in_its_row(hardware):
    call = packed(hardware, [0, 9, 30])
    want = gradients(call)
    call["k"][0, 9] = math.nan
    assert all(torch.equal(gradients(call)[name][:, :9], want[name][:, :9]) for name in "qkvab")


def test_offsets_past_32_bits(cpu, tmp_path):
    """The file is sparse."""
    call = make_training(cpu, 3, rows=2, **LAYERS["gdn ready"])
    far = torch.from_file(str(tmp_path / "far"), shared=True, size=(1 << 31) + call["v"].numel(), dtype=torch.float32)
    v = far.as_strided(call["v"].shape, (1 << 31, *call["v"].stride()[1:])).copy_(call["v"])
    assert all_same_bits(gradients(call | {"v": v}).values(), gradients(call).values())


def test_beta_up_to_two_and_a_scale(hardware):
    call = packed(hardware, [0, 40])
    check_gradients(call | {"gate": dataclasses.replace(call["gate"], beta_scale=2.0), "scale": 3.0})
