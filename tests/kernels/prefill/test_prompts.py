"""`prefill` against the reference, on every back end."""

import copy
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import deltawave as dw
from deltawave.runtime.devices import running_on

from support.backends import fresh
from support.layers import (
    BF16,
    F16,
    F32,
    all_same_bits,
    by_column,
    check,
    check_prefill,
    indices,
    make_call,
    make_prompts,
    padded,
    pools_of,
    run_on_a_copy,
    with_conv_state,
)

FUSED = {"conv": 4, "norm": "silu"}
KINDS = ["gdn", "kda"]


@pytest.mark.parametrize("gate", ["ready", "softplus", "bounded"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_every_gate_on_rows_of_every_length(backend, kind, gate):
    check_prefill(make_prompts(backend, [1, 1, 2, 18, 35, 102], 104, kind, gate=gate))


@pytest.mark.parametrize("inputs", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_conv_and_norm_in_every_type(backend, kind, inputs):
    call = make_prompts(backend, [1, 1, 3, 40, 41], 45, kind, inputs=inputs, state=inputs, weights=inputs, **FUSED)
    check_prefill(call | {"has_initial_state": indices(backend, [0, 1, 0, 1], torch.bool)})


@pytest.mark.parametrize(
    ("kind", "layer"),
    [
        ("gdn", {"inputs": F16, "norm": "sigmoid"}),
        ("gdn", {"conv": 2, "bias": False, "gate": "ready"}),
        ("kda", {"conv": 3, "state": F16}),
    ],
)
@pytest.mark.grid
def test_rows_of_one_length(backend, kind, layer):
    for tokens in ((), (0,), (1,), (21,)):
        check_prefill(make_call(backend, kind, tokens=tokens, **{"inputs": BF16} | layer))


@pytest.mark.parametrize(
    ("kind", "heads", "dims"),
    [
        ("gdn", (1, 2), (128, 128)),
        ("kda", (1, 1), (128, 128)),
        ("gdn", (1, 3), (8, 8)),
        ("kda", (2, 2), (40, 24)),
        ("gdn", (1, 1), (256, 264)),
        ("gdn", (1, 1), (512, 16)),
    ],
)
@pytest.mark.grid
def test_head_counts_and_sizes(backend, kind, heads, dims):
    check_prefill(make_call(backend, kind, heads, dims, rows=1, tokens=(19,), inputs=BF16, norm="silu"))


@pytest.mark.parametrize("layout", [by_column, lambda x: padded(x, before=1, step=2)], ids=["dv", "strided"])
def test_other_layouts_of_the_state(backend, layout):
    call = make_prompts(backend, [0, 20, 37], 37)
    check_prefill(call | {"state": layout(call["state"])})


def test_strided_inputs_give_the_bits_of_dense_ones(backend):
    call = make_prompts(backend, [0, 20, 37], 37, "kda", **FUSED)
    strided = {name: padded(call[name], before=1, step=2) for name in "qkvab"}
    strided |= {
        "out": padded(call["v"], step=2),
        "norm": replace(call["norm"], z=padded(call["norm"].z, before=1, step=3)),
    }
    assert all_same_bits(*(run_on_a_copy(call, dw.prefill, **changes) for changes in (strided, {})))


def test_values_grouped_by_key_head_and_a_given_output(backend):
    call = make_prompts(backend, [0, 20, 37], 37)
    grouped = {name: call[name].unflatten(2, (2, 2)) for name in "vab"}
    out = padded(torch.zeros_like(call["v"]), after=8)
    assert check_prefill(call | grouped | {"out": out, "scale": 0.3}) is out


@pytest.mark.parametrize("layer", [{}, FUSED, {"inputs": F32}], ids=["plain", "fused", "f32"])
def test_idle_rows_give_zeros_whatever_they_hold(backend, layer):
    call = make_prompts(backend, [0, 20, 37, 60], 60, **layer)
    for tensor in (*(call[name] for name in "qkvab"), *([call["norm"].z] if "norm" in call else [])):
        tensor[0, 20:] = math.nan
    slots = {"read_indices": indices(backend, [3, 0, -1]), "write_indices": indices(backend, [-1, 1, 2])}
    assert not check_prefill(call | slots | {"null_slot": 0})[0, 20:].any()


def test_a_slot_past_the_pool_makes_its_row_nan_and_touches_nothing(gpu_backend):
    call = make_prompts(gpu_backend, [0, 20, 37], 37, **FUSED)
    slots = {"write_indices": indices(gpu_backend, [-1, 99])}
    out, *pools = run_on_a_copy(call | slots, dw.prefill)
    assert out[0, :20].isfinite().all()
    assert out[0, 20:].isnan().all()
    assert all_same_bits(pools, list(pools_of(call).values()))


@pytest.mark.parametrize("edges", [[0, 30, 10, 40], [0, 10, 20, 2**31 - 1], [-50, 10, 20, 30], [45, 44, 99, 3]])
@pytest.mark.parametrize("config", [None, "np2_rt1_bpv1+pieces+fused"])
@pytest.mark.grid
def test_bad_cu_seqlens_stay_inside_the_tensors(gpu_backend, monkeypatch, edges, config):
    monkeypatch.setattr("deltawave.compiler.simulator.machine.check_global_races", lambda *_: None)  # Rows may overlap.
    call = make_prompts(gpu_backend, edges, 40, **FUSED) | {"config": config}
    around = torch.full((3, *call["v"].shape[1:]), 7.0, dtype=BF16, device=gpu_backend.device)
    dw.prefill(**call, out=around[1:2])  # The simulator refuses any access that is out of bounds.
    assert (around[::2] == 7).all()
    with pytest.raises(ValueError, match=r"cu_seqlens\[\d\] is"):
        dw.prefill(**call, validate=True)


def test_the_cpu_refuses_bad_cu_seqlens_before_it_writes(cpu):
    call = make_prompts(cpu, [0, 30, 10], 40)
    before = call["state"].clone()
    with pytest.raises(ValueError, match=r"cu_seqlens\[2\] is 10; it needs to be from 30 to 40"):
        dw.prefill(**call)
    assert torch.equal(call["state"], before)


def tokens_of(call, start, stop):
    part = {name: call[name][:, start:stop] for name in "qkvab"}
    return call | part | {"norm": replace(call["norm"], z=call["norm"].z[:, start:stop])}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4)
@given(cuts=st.lists(st.integers(0, 40), min_size=1, max_size=2))
@pytest.mark.grid
def test_a_prompt_split_anywhere_and_then_decoded_agrees_with_one_pass(backend, kind, cuts):
    def in_parts(**call):
        edges = [0, *sorted(cuts), 40]
        outputs = [dw.prefill(**tokens_of(call, *part)) for part in itertools.pairwise(edges)]
        return torch.cat([*outputs, *(dw.decode(**tokens_of(call, t, t + 1)) for t in (40, 41))], dim=1)

    call = make_call(backend, kind, rows=1, tokens=(42,), inputs=BF16, **FUSED) | {"write_indices": None}
    check(call, in_parts, limit=lambda dtype: 1e-2)


def test_a_row_has_the_same_bits_alone_and_in_a_batch_that_fills_the_gpu(backend):
    call = make_prompts(backend, [0, 3, 40, *range(41, 57)], 56, dims=(32, 128))
    alone = {name: call[name][1:2] for name in ("read_indices", "write_indices")} | {
        "cu_seqlens": call["cu_seqlens"][1:3]
    }
    results = (run_on_a_copy(call | changes, dw.prefill) for changes in ({}, alone))
    assert all_same_bits(*([out[0, 3:40], state[call["write_indices"][1]]] for out, state in results))


@pytest.mark.parametrize("first", [(1, 1), (40, 2)])
def test_no_length_and_no_batch_causes_a_compilation(backend, monkeypatch, first):
    runtime = fresh(backend)
    with running_on(runtime):
        dw.prefill(**make_call(runtime, rows=first[0], tokens=first[1:], inputs=BF16, dims=(32, 16)))
        monkeypatch.setattr(runtime, "_load", lambda kernel: pytest.fail(f"{kernel.name} was compiled"))
        monkeypatch.setattr(runtime, "simulate", lambda *launch: None, raising=False)  # It would take a minute.
        for rows, tokens in ((1, ()), (3, (0,)), (2, (33,)), (50, (1,)), (0, (5,)), (1, (4100,))):
            call = make_call(runtime, rows=rows, tokens=tokens, inputs=BF16, dims=(32, 16))
            dw.prefill(**call)
            dw.prefill(**call | {"k": call["k"].mT.contiguous().mT})


def test_the_workspace_is_what_the_manual_says(gpu_backend):
    call = make_prompts(gpu_backend, [0, 64], 64, **FUSED)
    call["out"] = dw.prefill(**copy.deepcopy(call))
    for changes, size in (({}, 64 * (8 * 2 * 32 + 2 * 4 * 64) + 128), ({"conv": None}, 128)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            dw.prefill(**call | changes)
        assert [x.concrete_inputs[0] for x in profile.events() if x.name == "aten::empty"][-1:] == [[size]]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"has_initial_state": torch.ones(2)},
            TypeError,
            "has_initial_state has type torch.float32; it needs torch.bool",
        ),
        (
            {"has_initial_state": torch.ones(3, dtype=bool)},
            ValueError,
            r"has_initial_state has shape \[3\]; it needs \[2\]",
        ),
        ({"has_initial_state": True}, TypeError, "has_initial_state is True; it needs to be a torch.Tensor"),
        ({"config": "np4_rt1_bpv2"}, dw.PinRefused, "is a GPU's"),
    ],
)
def test_refusals(cpu, changes, error, message):
    with pytest.raises(error, match=message):
        dw.prefill(**make_prompts(cpu, [0, 2, 5], 5) | changes)


def test_the_limit_on_tokens(cpu):
    call = make_call(cpu, rows=1, tokens=(1,))
    with pytest.raises(ValueError, match=r"the limit is 2\^30"):
        dw.prefill(**call | {name: call[name].expand(1, 2**30 + 1, *call[name].shape[2:]) for name in "qkvab"})


def test_a_large_head_on_a_small_stack(cpu):
    call = make_call(cpu, heads=(1, 1), dims=(512, 512), tokens=(5,))
    dw.prefill(**copy.deepcopy(call))
    earlier = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as thread:
            check_prefill(call, lambda **call: thread.submit(running_on(cpu)(dw.prefill), **call).result())
    finally:
        threading.stack_size(earlier)


def test_taps_with_their_channels_contiguous(backend):
    call = make_prompts(backend, [0, 2, 30], 30, conv=4)
    check_prefill(with_conv_state(call, by_column(call["conv"].state)))
