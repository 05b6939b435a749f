"""Decode with several tokens in a row, and no journal."""

import functools

import pytest
import torch

import deltawave as dw
from deltawave.runtime.devices import running_on

from support.backends import fresh
from support.kernels import watch_launches
from support.layers import (
    BF16,
    F32,
    all_same_bits,
    by_column,
    check,
    indices,
    make_call,
    make_prompts,
    padded,
    run_on_a_copy,
)

FUSED = {"conv": 4, "norm": "silu"}


def with_a_slot_for_each_token(backend, **layer):
    """As the engines verify drafts: row 0 overwrites the slot that it starts from, and row 1 is idle."""
    call = make_call(backend, rows=3, tokens=(3,), slots=10, **layer)
    slots = {"read_indices": indices(backend, [2, -1, 9]), "write_indices": indices(backend, [-1, -1, -1])}
    return call | slots | {"snapshots": dw.Snapshots(indices(backend, [[1, 2, 3], [4, 5, 6], [7, -1, 0]]))}


@pytest.mark.parametrize(("kind", "inputs", "parts"), [("gdn", BF16, FUSED), ("kda", F32, FUSED), ("gdn", BF16, {})])
def test_a_snapshot_after_each_token(backend, kind, inputs, parts):
    check(with_a_slot_for_each_token(backend, kind=kind, inputs=inputs, **parts) | {"validate": True})


def test_snapshots_in_other_pools_of_another_type_and_layout(backend):
    call = with_a_slot_for_each_token(backend, **FUSED)
    pools = by_column(call["state"].bfloat16()), call["conv"].state.clone()
    check(call | {"snapshots": dw.Snapshots(call["snapshots"].indices, None, *pools)})


@pytest.mark.parametrize("parts", [{"conv": 2}, {"norm": "sigmoid"}, FUSED], ids=str)
def test_ragged_rows_with_conv_and_norm(backend, parts):
    call = make_prompts(backend, [1, 2, 2, 7], 9, **parts)
    check(call | {"k": padded(call["k"], before=1, step=2)})


@pytest.mark.parametrize("kind", ["gdn", "kda"])
def test_ragged_rows_with_conv_norm_and_snapshots_are_one_launch(backend, monkeypatch, kind):
    """Without clusters, a conv state that several workgroups read is stored after them."""
    runtime, call = fresh(backend), make_prompts(backend, [0, 1, 1, 5], 6, kind, dims=(128, 128), slots=10, **FUSED)
    call |= {"read_indices": indices(backend, [0, 1, 2]), "write_indices": indices(backend, [0, 3, 4])}
    call["snapshots"] = dw.Snapshots(
        indices(backend, [[5, -1], [6, -1], [2, 7]]), indices(backend, [[0, 1]] * 2 + [[3, 1]])
    )
    runtime.compiles_ahead, launches = False, watch_launches(runtime, monkeypatch)
    with running_on(runtime):
        check(call)
    assert len(launches) == (1 if runtime.target.max_cluster > 1 else 2)


@pytest.mark.grid
@pytest.mark.parametrize("parts", [{"conv": 3}, {"norm": "silu"}, FUSED], ids=str)
@pytest.mark.parametrize(
    "config",
    ["nw1_wtk4_bpv1", "nw2_wtk4_bpv1+cluster_taps", "nw2_wtk4_bpv1+conv_once+norm_gate_once+out_lds", "nw1_wtk4_bpv2"],
)
def test_any_tile_of_the_recurrence_takes_conv_and_norm(gpu_backend, config, parts):
    call = make_prompts(gpu_backend, [0, 3, 4], 4, "kda", inputs=F32, **parts)
    check(call, functools.partial(dw.decode, config=config))


def test_a_head_too_large_for_one_workgroups_registers(backend):
    check(make_prompts(backend, [0, 2], 2, heads=(1, 1), dims=(256, 256), **FUSED))


def test_a_row_has_the_same_bits_alone_and_in_a_batch(hardware):
    call = make_call(hardware, rows=50, tokens=(3,), dims=(128, 128), inputs=BF16, conv=4)
    alone = {name: call[name][7:8] for name in (*"qkvab", "read_indices", "write_indices")}
    (out, *pools), (row, *own) = run_on_a_copy(call), run_on_a_copy(call | alone)
    slot = call["write_indices"][7].item()
    assert all_same_bits([out[7:8], *(pool[slot] for pool in pools)], [row, *(pool[slot] for pool in own)])


def test_after_the_first_no_batch_or_length_compiles(hardware, monkeypatch):
    runtime = fresh(hardware)
    with running_on(runtime):
        dw.decode(**make_call(runtime, tokens=(2,), inputs=BF16, **FUSED))
        monkeypatch.setattr(runtime, "_load", lambda kernel: pytest.fail(f"{kernel.name} was compiled"))
        for rows, tokens in ((1, 5), (70, 3), (2, 0)):
            call = make_call(runtime, rows=rows, tokens=(tokens,), inputs=BF16, **FUSED)
            check(call)
            check(call | {"q": padded(call["q"], step=2)})


def test_snapshots_of_the_wrong_type_are_refused(cpu):
    with pytest.raises(TypeError, match=r"snapshots is a torch\.Tensor; it needs to be a Snapshots"):
        dw.decode(**make_call(cpu), snapshots=torch.zeros(2, 1))
