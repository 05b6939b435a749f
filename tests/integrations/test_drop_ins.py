"""FLA's, vLLM's and SGLang's functions: against the reference, and on a GPU against each real one that is installed."""

import inspect
import re

import pytest
import torch
from torch.autograd import forward_ad

import deltawave as dw
from deltawave.integrations import fla
from deltawave.runtime.devices import running_on

from support.backends import fresh
from support.drop_ins import CASES, SCRATCH, VERIFY, compare, ours, run
from support.kernels import watch_launches
from support.layers import BF16, F32, all_same_bits, indices, make_call
from support.training import check_gradients, make_training

TRACKED, CHECKPOINTS = "sglang chunk_gated_delta_rule tracked", "vllm chunk_gated_delta_rule checkpoints"


@pytest.mark.parametrize("name", CASES)
def test_against_the_reference(backend, name):
    if backend.device == "cpu" and backend.target.is_gpu and "chunk" in name and backend.target.wave_size == 64:
        pytest.skip("one simulated wave size is enough for the addressing")
    arguments, want = CASES[name][1](backend)
    compare(run(ours(name), arguments, want), want, 1e-2 if "chunk" in name else None)


@pytest.mark.parametrize("name", CASES)
def test_against_the_real_function(cuda, name):
    path, make = CASES[name]
    module, _, function = path.rpartition(".")
    theirs = getattr(pytest.importorskip(module), function)
    newer = inspect.signature(ours(name)).parameters.keys() - inspect.signature(theirs).parameters.keys()
    if lacking := newer & make(cuda)[0].keys():
        pytest.skip(f"the installed release lacks {sorted(lacking)}")
    with torch.inference_mode():
        got, want = (run(x, *make(cuda)) for x in (ours(name), theirs))
    assert {key: x.dtype for key, x in got.items()} == {key: x.dtype for key, x in want.items()}
    compare(got, want, 2e-2)


@pytest.mark.parametrize("name", [x for x in CASES if not x.startswith("fla") and "chunk" not in x])
def test_an_engines_step_is_one_launch_and_no_other_work(simulator, monkeypatch, name):
    runtime = fresh(simulator)
    runtime.compiles_ahead = False
    launches, (arguments, _) = watch_launches(runtime, monkeypatch), CASES[name][1](runtime)
    with running_on(runtime), torch.profiler.profile() as profile:
        ours(name)(**arguments)
    harmless = "deltawave::|empty|as_strided|select|slice|view|flatten|reshape|split|expand|unsqueeze|alias|numel"
    assert [x.name for x in profile.events() if not re.search(harmless, x.name)] == []
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (SCRATCH, {"retrieve_parent_token": torch.zeros(3, 3)}, "retrieve_parent_token is given"),
        (SCRATCH, {"cache_ring": True}, "cache_ring is given"),
        (SCRATCH, {"softplus_beta": 2.0}, "the softplus has beta 2.0"),
        (VERIFY, {"threshold": 10}, "threshold 10"),
        (VERIFY, {"inplace_final_state": False}, "needs initial_state, ssm_state_indices and inplace_final_state"),
        ("sglang causal_conv1d_update verify", {"retrieve_next_token": torch.zeros(2, 3)}, "retrieve_next_token"),
        ("vllm causal_conv1d_update decode", {"activation": "gelu"}, "activation is 'gelu'"),
        (SCRATCH, {"u_states_buffer": torch.zeros(1)}, "u_states_buffer is given"),
        ("fla chunk_gated_delta_rule states", {"chunk_size": 32}, "chunk_size"),
        ("sglang chunk_gated_delta_rule plain", {"head_first": True}, "head_first is given"),
        ("fla chunk_gated_delta_rule plain", {"cp_context": object()}, "cp_context is given"),
        ("fla chunk_kda plain", {"chunk_size": 32}, "chunk_size"),
        ("fla chunk_kda plain", {"head_first": True}, "head_first is given"),
        ("fla fused_recurrent_gated_delta_rule plain", {"gv": torch.zeros(1)}, "gv is given"),
        ("fla fused_recurrent_gated_delta_rule plain", {"gk": torch.zeros(1)}, "gk beside g is given"),
    ],
)
def test_what_is_not_supported_raises_before_anything_is_written(cpu, name, changes, message):
    assert_refused(cpu, name, changes, fla.Unsupported, message)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (TRACKED, {"track_chunk_idx": None}, "track_state and track_chunk_idx need to be given together"),
        (TRACKED, {"track_state": torch.zeros(3, 4, 32, 16).half()}, "track_state has type torch.float16"),
        (TRACKED, {"track_state": torch.zeros(2, 4, 32, 16)}, "track_state has shape"),
        (TRACKED, {"track_chunk_idx": torch.zeros(3)}, "track_chunk_idx has type"),
        (TRACKED, {"track_chunk_idx": torch.zeros(3, device="meta").int()}, "track_chunk_idx is on meta"),
        (TRACKED, {"out": None}, "out and output_indices need to be given together"),
        (TRACKED, {"out": torch.zeros(1, 200, 4, 16).bfloat16()}, "out has shape"),
        (TRACKED, {"output_indices": torch.arange(199)}, "output_indices has shape"),
        (CHECKPOINTS, {"checkpoint_state": None}, "need to be given together"),
        (CHECKPOINTS, {"checkpoint_state": torch.zeros(3, 4, 32, 16)}, "checkpoint_state has shape"),
        (CHECKPOINTS, {"checkpoint_offsets": torch.arange(3)}, "checkpoint_offsets has shape"),
    ],
)
def test_a_bad_place_for_a_result_raises_before_anything_is_written(cpu, name, changes, message):
    assert_refused(cpu, name, changes, (TypeError, ValueError), message)


def assert_refused(cpu, name, changes, error, message):
    (arguments, _), (before, _) = (CASES[name][1](cpu) for _ in range(2))
    with pytest.raises(error, match=message):
        ours(name)(**arguments | changes)
    floats = [key for key, x in before.items() if torch.is_tensor(x) and x.is_floating_point()]
    assert all(torch.equal(arguments[key], before[key]) for key in floats)


@pytest.mark.parametrize("name", ["sglang chunk_kda tracked", "sglang chunk_kda tracked_alone"])
def test_a_tracked_state_is_not_rounded_and_a_padded_row_has_none(cpu, name):
    arguments, _ = CASES[name][1](cpu)
    first = arguments["initial_state"][3].clone()
    padded = {"initial_state_indices": indices(cpu, [3, -1, 2]), "track_chunk_idx": indices(cpu, [0, 0, 2**26])}
    ours(name)(**arguments | padded)
    assert torch.equal(arguments["track_state"][0], first)
    assert arguments["track_state"][1:].eq(1).all()


def test_sglangs_beta_can_be_rounded_to_its_inputs_type(cpu):
    arguments, _ = CASES[name := "sglang fused_sigmoid_gating_delta_rule_update decode"][1](cpu)
    state, rounded = arguments["initial_state_source"], arguments["b"].sigmoid().float().logit()
    ours(name)(**arguments | {"initial_state_source": (want := state.clone()), "b": rounded})
    ours(name)(**arguments | {"initial_state_source": (unrounded := state.clone())})
    ours(name)(**arguments, round_beta_to_input_dtype=True)
    assert (state - want).norm() < 1e-2 * (state - unrounded).norm()


def test_flas_states_for_a_graph_have_room_for_any_lengths(cpu):
    arguments, want = CASES[name := "fla chunk_gated_delta_rule states"][1](cpu)
    arguments["cu_seqlens"] = indices(cpu, [0, 3, 75, 150, 150])
    arguments["initial_state"] = torch.cat([arguments["initial_state"], arguments["initial_state"][:1]])
    got = run(ours(name), arguments | {"use_graph": True, "max_num_seqs": 4}, ["out", "chunks"])
    assert got["chunks"].shape[1] == 6
    compare(got, want, 1e-2)


@pytest.mark.parametrize("count", [0, 4, 2**32 + 1])
@pytest.mark.parametrize(
    ("name", "pool", "tokens"), [(VERIFY, "initial_state", 3), ("vllm causal_conv1d_update verify", "conv_state", 4)]
)
def test_an_accepted_count_out_of_range_gives_nan_and_touches_nothing(backend, name, pool, tokens, count):
    arguments, _ = CASES[name][1](backend)
    own, count = [2, 5, 7] if name == VERIFY else [3], count + (count == 4) * (name != VERIFY)
    before = arguments[pool][own]
    counts = indices(backend, [count, 1, 0], torch.int64)
    out = run(ours(name), arguments | {"num_accepted_tokens": counts}, ["out"])["out"].squeeze(0)
    assert out[:tokens].isnan().all()
    assert out[tokens:].isfinite().all()
    assert all_same_bits([before], [arguments[pool][own]])


@pytest.mark.parametrize(
    ("name", "narrow"),
    [(VERIFY, "ssm_state_indices"), (SCRATCH, "intermediate_states_buffer")],
)
def test_a_row_with_more_drafts_than_room_for_their_states_gives_nan(backend, name, narrow):
    arguments, _ = CASES[name][1](backend)
    assert run(ours(name), arguments | {narrow: arguments[narrow][:, :2]}, ["out"])["out"][0, :3].isnan().all()


@pytest.mark.parametrize(
    ("name", "argument", "shape"),
    [
        (SCRATCH, "a", (2, 4, 4)),
        (SCRATCH, "a", (6, 64)),
        (VERIFY, "b", (4, 4)),
        ("fla chunk_kda plain", "g", (3, 150, 4)),
        ("fla chunk_gated_delta_rule plain", "g", (3, 150, 4, 16)),
    ],
)
def test_a_gate_of_another_shape_is_not_reinterpreted(cpu, name, argument, shape):
    with pytest.raises(ValueError, match=f"^{argument} has shape"):
        ours(name)(**CASES[name][1](cpu)[0] | {argument: torch.zeros(shape)})


def test_flas_optional_gates_and_the_former_name_of_its_layout(cpu):
    arguments, _ = CASES["fla fused_recurrent_kda plain"][1](cpu)
    g, ones = arguments.pop("g"), torch.ones_like(arguments.pop("beta"))
    for given, meant in (({"gk": g}, g), ({}, g * 0)):
        got = fla.fused_recurrent_gated_delta_rule(**arguments, **given)
        torch.testing.assert_close(got, fla.fused_recurrent_kda(**arguments, g=meant, beta=ones))
    fresh = arguments | {"g": g, "beta": ones, "initial_state": None}
    with pytest.warns(DeprecationWarning, match="now called state_v_first"):
        assert fla.chunk_kda(**fresh, transpose_state_layout=True)[1].shape == (3, 4, 32, 16)
    assert fla.chunk_kda(**fresh | {"output_final_state": False})[1] is None


@pytest.mark.parametrize("v_first", [False, True])
def test_flas_functions_take_any_head_size(hardware, v_first):
    call = make_call(hardware, "kda", dims=(20, 12), tokens=(5,), slots=2) | {
        "read_indices": None,
        "write_indices": None,
    }
    gate, state = call["gate"], call["state"].clone() if v_first else call["state"].mT.clone()
    flags = dict.fromkeys((f"use_{x}_in_kernel" for x in ("gate", "qk_l2norm", "beta_sigmoid")), True)
    got = fla.fused_recurrent_kda(
        *(call[x] for x in "qkvab"), gate.A_log, gate.dt_bias, None, state, True, state_v_first=v_first, **flags
    )
    want = dw.reference.decode(**call).float(), call["state"] if v_first else call["state"].mT
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("kind", "dims", "inputs", "v_first"),
    [
        ("gdn", (16, 24), F32, True),
        ("kda", (20, 12), F32, False),
        pytest.param("gdn", (128, 128), BF16, False, marks=pytest.mark.slow),
    ],
)
def test_flas_chunk_functions_have_gradients(hardware, kind, dims, inputs, v_first):
    def chunk(q, k, v, a, b, initial_state, gate, cu_seqlens):
        function, turned = fla.chunk_kda if kind == "kda" else fla.chunk_gated_delta_rule, not v_first
        flags = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
        flags |= {"A_log": gate.A_log, "dt_bias": gate.dt_bias, "cu_seqlens": cu_seqlens, "state_v_first": v_first}
        out, state = function(q, k, v, a, b, None, initial_state.mT if turned else initial_state, True, **flags)
        return out, state.mT if turned else state

    check_gradients(make_training(hardware, 30, edges=[0, 9, 30], kind=kind, dims=dims, inputs=inputs), chunk)


@pytest.mark.parametrize("result", [0, 1])
def test_as_in_fla_the_recurrent_functions_have_none(cpu, result):
    q, g = torch.ones(1, 2, 1, 8, requires_grad=True), torch.zeros(1, 2, 1)
    results = fla.fused_recurrent_gated_delta_rule(q, q, q, g, output_final_state=True)
    with pytest.raises(fla.Unsupported, match="no gradient"):
        results[result].sum().backward()


@pytest.mark.parametrize("function", [fla.chunk_kda, fla.fused_recurrent_kda])
@pytest.mark.parametrize(
    ("name", "shape", "needed"),
    [("k", [1, 3, 2, 18], [1, 3, 2, 20]), ("initial_state", [1, 2, 22, 20], [1, 2, 20, 22]), ("dt_bias", [2], [40])],
)
def test_padding_a_head_hides_no_wrong_shape(cpu, function, name, shape, needed):
    x, v = torch.ones(1, 3, 2, 20), torch.ones(1, 3, 2, 22)
    call = {"q": x, "k": x, "v": v, "g": x, "beta": x[..., 0], "A_log": torch.ones(2), "use_gate_in_kernel": True}
    with pytest.raises(ValueError, match=re.escape(f"{name} has shape {shape}; it needs {needed}")):
        function(**call | {name: torch.ones(shape)})


@pytest.mark.parametrize("function", [fla.chunk_kda, fla.fused_recurrent_kda])
@pytest.mark.parametrize("size", [8, 12])
def test_flas_functions_drop_no_tangent(cpu, function, size):
    x = torch.ones(1, 3, 2, size)
    with forward_ad.dual_level(), pytest.raises(fla.Unsupported, match="no forward-mode derivative"):
        function(x, x, forward_ad.make_dual(x, x), -x, x[..., 0])


def test_a_conv_in_place_names_its_input_as_the_caller_does(cpu):
    arguments, _ = CASES[name := "sglang causal_conv1d_update verify"][1](cpu)
    with pytest.raises(TypeError, match=r"^x has type torch\.float64"):
        ours(name)(**arguments | {"x": arguments["x"].double()})
