"""What breaks a chunked recurrence, and the kinds of fault that users of other prefill kernels have reported."""

import itertools
import math

import pytest
import torch

import deltawave as dw
from deltawave.compiler.targets import GPU_TARGETS
from deltawave.runtime.devices import running_on
from deltawave.runtime.simulator import SimulatorRuntime

from support.layers import (
    BF16,
    F16,
    F32,
    all_same_bits,
    check_prefill,
    indices,
    make_call,
    make_prompts,
    padded,
    run_on_a_copy,
    with_conv_state,
)

KINDS = ["gdn", "kda"]
FUSED = {"conv": 4, "norm": "silu"}


def one_key(backend, kind, beta, tokens, noise=0.0, inputs=BF16):
    """From a zero state, with almost no decay, and with beta and the key just varied enough to round differently."""
    call = make_call(backend, kind, (1, 1), (32, 16), rows=1, tokens=(tokens,), inputs=inputs, gate="ready")
    k = (call["k"][:, :1] + noise * call["k"]).to(inputs)
    gates = {"a": call["a"].float() * 1e-5, "b": beta - 0.005 * call["b"].float()}
    return call | gates | {"k": k, "q": k + 0.5 * call["q"], "state": call["state"].zero_()}


@pytest.mark.parametrize(("beta", "noise"), [(0.99, 0.0), (1.0, 0.01), (1.25, 0.0), (1.99, 0.0), (2.0, 0.01)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_one_key_for_thousands_of_tokens(hardware, kind, beta, noise):
    check_prefill(one_key(hardware, kind, beta, 4096, noise))


@pytest.mark.parametrize(("kind", "beta"), [("gdn", 0.99), ("gdn", 1.99), ("kda", 0.99), ("kda", 1.99)])
@pytest.mark.grid
def test_one_key_in_the_simulator(gpu_backend, kind, beta):
    check_prefill(
        one_key(gpu_backend, kind, beta, 2048 if kind == "gdn" and gpu_backend.target.wave_size == 32 else 256)
    )


@pytest.mark.parametrize("inputs", [F16, F32], ids=str)
@pytest.mark.grid
def test_one_key_in_the_other_types(backend, inputs):
    check_prefill(one_key(backend, "gdn", 1.99, 256, inputs=inputs))


def test_without_split_operands_strong_writes_would_be_wrong(simulator, monkeypatch):
    monkeypatch.setattr("deltawave.kernels.prefill.gpu.solve.MAX_STRENGTH", math.inf)
    with pytest.raises(AssertionError, match="wrong"):
        check_prefill(one_key(simulator, "gdn", 1.99, 256) | {"config": "np3_rt1_bpv1"})  # No other test traces it.


@pytest.mark.parametrize("kind", KINDS)
def test_one_key_from_a_conv_under_a_gate_that_doubles_beta(backend, kind):
    call = make_call(backend, kind, (1, 1), (32, 16), rows=1, tokens=(256,), inputs=BF16, conv=4)
    steady = {name: call[name][:, :1] + 0.01 * call[name] for name in "kv"}
    gate = dw.Gate(call["gate"].A_log - 12, call["gate"].dt_bias, beta_scale=2.0)
    check_prefill(call | steady | {"b": call["b"] * 0.1 + 6, "gate": gate})


@pytest.mark.parametrize("config", ["auto", "np2_rt1_bpv1+pieces"])
@pytest.mark.parametrize("strong", [slice(0, 64), slice(128, 192)], ids=["early", "late"])
@pytest.mark.grid
def test_only_some_heads_and_tokens_write_strongly(gpu_backend, config, strong):
    call = make_call(gpu_backend, heads=(1, 3), dims=(32, 16), tokens=(192,), inputs=BF16, gate="ready")
    call["k"][1], call["a"][1] = call["k"][1, 0], 0.0
    call["b"] = call["b"].float() * 0.01
    call["b"][1, strong, 1] = 1.99
    check_prefill(call | {"write_indices": None, "config": config})


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.25, 0.4])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_queries_all_but_orthogonal_to_steady_keys(backend, kind, noise):
    call = make_call(backend, kind, (1, 1), (128, 16), rows=1, tokens=(128,), inputs=F32)
    q, k, v = (call[name][:, :1] for name in "qkv")
    means = {"q": q - k * (q * k).sum() / k.square().sum(), "k": k, "v": v}
    steady = {name: (mean + noise * call[name].flip(1)).bfloat16() for name, mean in means.items()}
    gate = dw.Gate(call["gate"].A_log * 0 - 4, call["gate"].dt_bias)
    check_prefill(call | steady | {"gate": gate, "state": call["state"].zero_()})


@pytest.mark.parametrize("kind", KINDS)
def test_steep_decays(backend, kind):
    call = make_prompts(backend, [0, 64, 100], 100, kind, gate="ready")
    g = call["a"].float() * 0.01
    g[0, :64], g[0, 70], g[0, 90, 1] = math.log(1e-12), -math.inf, -1e30
    check_prefill(call | {"a": g})


def test_steep_and_slow_channels_side_by_side(backend):
    call = make_prompts(backend, [0, 100], 100, "kda", gate="ready")
    check_prefill(call | {"a": call["a"].float() * torch.logspace(-4, 3, 32, device=backend.device)})


@pytest.mark.parametrize(("name", "factor"), list(itertools.product("qkv", [1e-9, 1e9])))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_inputs_far_outside_the_range_of_f16(backend, kind, name, factor):
    call = make_prompts(backend, [0, 40], 40, kind, gate="ready")
    check_prefill(call | {name: call[name] * factor, "state": call["state"].zero_()})


@pytest.mark.parametrize("arch", ["sm_80", "gfx90a"])
def test_short_keys_where_f16_is_subnormal(arch):
    with running_on(runtime := SimulatorRuntime(GPU_TARGETS[arch])):
        call = make_prompts(runtime, [0, 40], 40, "kda", heads=(1, 1), dims=(128, 16))
        check_prefill(call | {name: call[name] * 1.5e-4 for name in "qk"} | {"scale": 1.0})


def test_keys_that_are_not_normalised(backend):
    call = make_prompts(backend, [0, 40], 40, gate="ready")
    check_prefill(call | {"k": call["k"] * 0.2, "l2norm": False})


def test_an_f16_output_that_is_tiny_before_its_norm(backend):
    call = make_prompts(backend, [0, 20], 20, inputs=F16, norm="silu")
    check_prefill(call | {"scale": 1e-8, "norm": dw.Norm(call["norm"].z, call["norm"].weight, eps=0.0)})


@pytest.mark.parametrize("inputs", [BF16, F32], ids=str)
def test_a_recycled_slot_full_of_nan(backend, inputs):
    call = make_prompts(backend, [0, 1, 3, 6], 6, inputs=inputs, **FUSED)
    call |= {"has_initial_state": indices(backend, [0, 0, 0], torch.bool), "write_indices": None}
    results = []
    for filling in (math.nan, 0.0):
        for pool in (call["state"], call["conv"].state):
            pool[call["read_indices"].long()] = filling
        results.append(run_on_a_copy(call, dw.prefill))
    assert all_same_bits(*results)
    check_prefill(call)


def test_an_empty_sequence_keeps_its_state_and_taps(backend):
    call = make_prompts(backend, [0, 5, 5, 9], 9, state=BF16, **FUSED)
    check_prefill(call)
    for pool in (call["state"], call["conv"].state):
        assert all_same_bits(*(pool[call[name][1]][None] for name in ("read_indices", "write_indices")))


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_sequences_at_all(backend, tokens):
    assert not dw.prefill(**make_prompts(backend, [0], tokens, **FUSED)).any()
    assert dw.prefill(**make_call(backend, rows=0, tokens=(tokens,), inputs=BF16)).shape == (0, tokens, 4, 64)


def test_slots_and_tokens_past_32_bit_offsets(backend):
    call = make_prompts(backend, [0, 3], 3, state=BF16, **FUSED)
    call |= {"read_indices": indices(backend, [2]), "write_indices": None}
    want = run_on_a_copy(call, dw.prefill)
    stride = 2**30 + 2**16
    memory = torch.empty(2 * stride + 2**16, dtype=BF16, device=backend.device)  # Only a few pages are touched.
    state, taps, v = (
        memory.as_strided(x.shape, (stride, *x.stride()[1:]), start).copy_(x)
        for x, start in ((call["state"], 0), (call["conv"].state, 2**15), (call["v"][0], 3 * 2**14))
    )
    assert all_same_bits(
        [dw.prefill(**with_conv_state(call, taps) | {"state": state, "v": v[None]}), state, taps], want
    )


def test_more_rows_and_heads_than_a_grids_second_axis_holds(hardware):
    check_prefill(make_call(hardware, heads=(64, 64), dims=(8, 8), rows=1100, tokens=(2,), inputs=BF16))


@pytest.mark.parametrize("kind", KINDS)
def test_olmos_head_size_with_nan_past_each_tensor(backend, kind):
    call = make_call(backend, kind, heads=(3, 3), dims=(96, 192), rows=1, tokens=(17,), inputs=BF16)
    call["gate"] = dw.Gate(call["gate"].A_log, call["gate"].dt_bias, beta_scale=2.0)
    check_prefill(
        call | {name: padded(call[name].flatten(), after=64).view_as(call[name]) for name in (*"qkvab", "state")}
    )
