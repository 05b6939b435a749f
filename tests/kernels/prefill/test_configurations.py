"""Prefill's tiles, pins and tables; and its kernels as the assemblers and an export see them."""

import itertools
import json
import re
import struct
import subprocess
import sys

import pytest
import torch

import deltawave as dw
from deltawave.cli import main
from deltawave.compiler.ir import BF16, F16, F32
from deltawave.compiler.simulator import simulate
from deltawave.compiler.targets import GPU_TARGETS
from deltawave.dispatch.choose import id_of
from deltawave.dispatch.ids import format_id, parse_id
from deltawave.dispatch.space import Space
from deltawave.dispatch.table import SHIPPED, read_table
from deltawave.kernels.family import Measured
from deltawave.kernels.layer.request import Request
from deltawave.kernels.prefill.family import PREFILL
from deltawave.ops.checks import TORCH_TYPES

from support.backends import HOPPER
from support.kernels import choices_for, kernels_for, needs_ptxas, planned, ptxas_report, signature_of
from support.layers import all_same_bits, check_prefill, indices, make_call, make_prompts, run_on_a_copy

KINDS = ["gdn", "kda"]


def request_of(kind, dims=(128, 128), **fusion):
    return Request(kind, 2, 4, *dims, F32, **fusion)


def choices(kind, target=HOPPER, inputs=BF16, pin=None, **layer):
    """By size."""
    found = choices_for(request_of(kind, **layer), target, pin, PREFILL, inputs=inputs)
    return dict(zip(PREFILL.band_names, itertools.cycle(found), strict=False))


@pytest.mark.parametrize("kind", KINDS)
def test_tiles_give_the_same_bits(gpu_backend, kind):
    call = make_prompts(gpu_backend, [0, 70, 75], 75, kind, heads=(1, 1), dims=(32, 72))
    check_prefill(call | {"config": "np1_rt2_bpv1"})
    results = [run_on_a_copy(call, dw.prefill, config=x) for x in ("np1_rt2_bpv1", "np3_rt1_bpv2", "np2_rt1_bpv1")]
    assert all(all_same_bits(results[0], other) for other in results[1:])


@pytest.mark.parametrize(
    ("kind", "config", "layer"),
    [
        ("gdn", "np2_rt1_bpv1+wgmma", {"dims": (72, 128)}),
        ("gdn", "np2_rt2_bpv1+wgmma", {"dims": (32, 72), "conv": 4, "gate": "ready"}),
        ("gdn", "np2_rt1_bpv2+wgmma", {"dims": (40, 72)}),
        ("kda", "np3_rt1_bpv2+wgmma", {"dims": (64, 80)}),
    ],
)
def test_wgmma(gpu_backend, kind, config, layer):
    call = make_prompts(gpu_backend, [0, 70, 75], 75, kind, heads=(1, 1), **layer) | {"config": config}
    if gpu_backend.target.name != "sm_90":
        with pytest.raises(dw.PinRefused, match="wgmma is sm_90's alone"):
            dw.prefill(**call)
        return
    check_prefill(call | ({"b": call["b"] * 2} if "gate" in layer else {}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_rows_cut_into_pieces(gpu_backend, kind):
    call = make_prompts(gpu_backend, [3, 3, 195, 200, 330], 333, kind, heads=(1, 2), dims=(40, 24), gate="ready")
    call |= {"a": call["a"] * 0.01, "b": call["b"] * 0.2, "write_indices": None, "config": "np2_rt1_bpv1+pieces"}
    check_prefill(call | {"has_initial_state": indices(gpu_backend, [1, 1, 0, 0], torch.bool)})
    check_prefill(call | {"read_indices": indices(gpu_backend, [0, -1, 1, 2])})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("beta_scale", [1.0, 2.0])
@pytest.mark.grid
def test_pieces_with_conv_norm_and_snapshots(gpu_backend, kind, beta_scale):
    """Pieces have 64 tokens here. The snapshots lie at a row's ends, at a cut, and within first and later pieces."""
    call = make_prompts(gpu_backend, [2, 202], 203, kind, heads=(1, 1), dims=(32, 16), conv=4, norm="silu", slots=9)
    call["gate"] = dw.Gate(call["gate"].A_log - 5, call["gate"].dt_bias, beta_scale=beta_scale)
    call |= {"read_indices": indices(gpu_backend, [8]), "write_indices": None, "config": "np2_rt1_bpv1+pieces+fused"}
    slots, positions = (indices(gpu_backend, [x]) for x in (range(6), [0, 1, 128, 130, 199, 200]))
    check_prefill(call | {"snapshots": dw.Snapshots(slots, positions)})


@pytest.mark.slow
def test_a_long_row_of_few_heads_is_cut(simulator):
    call = make_call(simulator, heads=(1, 1), dims=(8, 8), rows=1, tokens=(2048,), inputs=torch.bfloat16)
    call["gate"] = dw.Gate(call["gate"].A_log - 6, call["gate"].dt_bias)
    assert not torch.equal(run_on_a_copy(call, dw.prefill, config="np4_rt1_bpv1+wgmma")[0], check_prefill(call))


@pytest.mark.parametrize(("kind", "inputs"), [("gdn", torch.bfloat16), ("gdn", torch.float16), ("kda", torch.bfloat16)])
@pytest.mark.grid
def test_fusing_changes_no_bit(gpu_backend, kind, inputs):
    """So a row's bits do not depend on whether its batch fills the GPU. The ring goes round twice."""
    call = make_prompts(
        gpu_backend, [1, 140], 141, kind, heads=(1, 1), dims=(40, 72), conv=3, norm="silu", inputs=inputs
    )
    check_prefill(call | {"config": "np1_rt1_bpv1+fused"})
    configs = ("np1_rt1_bpv1+fused", "np2_rt1_bpv2+fused", "np2_rt1_bpv2")
    results = [run_on_a_copy(call, dw.prefill, config=config) for config in configs]
    assert all(all_same_bits(results[0], other) for other in results[1:])


@pytest.mark.parametrize(
    ("case", "size"), list(itertools.product(["gdn-plain", "gdn-fused", "kda-fused"], PREFILL.band_names))
)
@pytest.mark.grid
def test_hoppers_defaults_at_their_own_head_size(gpu_backend, case, size):
    """The row has an odd number of chunks, and more than there are stages."""
    if gpu_backend.target.name != "sm_90":
        pytest.skip("they are sm_90's")
    kind, is_fused = case[:3], case.endswith("fused")
    config = id_of(choices(kind, conv=is_fused, norm=is_fused)[size])
    layer = {"conv": 4, "norm": "silu", "weights": torch.bfloat16} if is_fused else {}
    call = make_call(gpu_backend, kind, (1, 1), (128, 128), rows=1, tokens=(259,), inputs=torch.bfloat16, **layer)
    call["gate"] = dw.Gate(call["gate"].A_log - 4, call["gate"].dt_bias)
    check_prefill(call | {"config": config})


@pytest.mark.parametrize(("kind", "rows", "tokens"), [("gdn", 1, 8192), ("kda", 1, 131072), ("gdn", 8, 1024)])
def test_the_workspace_of_a_whole_layer_does_not_grow_with_the_tokens(kind, rows, tokens):
    request = Request(kind, 16, 32, 128, 128, F32, conv=True, norm=True)
    found = choices_for(request, family=PREFILL)
    plan = PREFILL.plan(signature_of(request, PREFILL), HOPPER, found, dense=True, processors=132)
    sizes, variant = {"rows": rows, "tokens": rows * tokens}, plan.variants[plan.select(rows, rows * tokens)]()
    sizes |= {name: variant.scalars[name](rows, rows * tokens) for name in {"piece_tokens"} & variant.scalars.keys()}
    assert sum(x.nbytes(sizes) for x in variant.workspace.values()) < (25 << 20 if rows == 1 else 2048)


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_of_plain_layers_still_fuses(kind):
    """As a sweep writes it. These are the rows of 0.1.0."""
    ids = ["np4_rt2_bpv1+pieces", "np4_rt1_bpv2+wgmma", "np4_rt1_bpv1+wgmma"]
    rows = Measured("sm_90", (128, 128), [parse_id(PREFILL, x) for x in ids])
    configs, _ = PREFILL.adapt(signature_of(request_of(kind, conv=True, norm=True), PREFILL), HOPPER, rows)
    assert [config.has("fused") for config in configs] == [True, False, True]


def test_a_decode_id_goes_token_by_token(gpu_backend):
    call = make_prompts(gpu_backend, [0, 9], 9) | {"config": "nw2_wtk4_bpv1"}
    assert all_same_bits(run_on_a_copy(call, dw.prefill), run_on_a_copy(call, dw.decode))


@pytest.mark.parametrize(
    ("rows", "tokens", "heads", "size", "variants"),
    [
        (1, 2048, 66, "long", 3),
        (2, 4095, 8, "few", 3),
        (3, 9999, 23, "many", 3),
        (1, 9, 67, "many", 1),
    ],
)
def test_the_size_of_a_call(rows, tokens, heads, size, variants):
    request = Request("gdn", 1, heads, 128, 128, F32)
    found = choices_for(request, family=PREFILL)
    plan = PREFILL.plan(signature_of(request, PREFILL), HOPPER, found, dense=True, processors=132)
    assert (found[plan.select(rows, tokens)].limit, len(plan.variants)) == (size, variants)


def test_ids_round_trip():
    space = Space(PREFILL, signature_of(request_of("gdn"), PREFILL), HOPPER)
    listed = [config for tile in space.tiles() for config in space.stacks(tile)]
    assert [parse_id(PREFILL, f" v1:{format_id(PREFILL, config)} ") for config in listed] == listed
    assert format_id(PREFILL, parse_id(PREFILL, "np4_rt1_bpv2+pieces+wgmma")) == "np4_rt1_bpv2+wgmma+pieces"


@pytest.mark.parametrize(
    ("pin", "layer", "reason"),
    [
        ("np4_rt1", {}, "prefill's starts with a tile"),
        ("np5_rt1_bpv1", {}, "NP is 5; it needs to be one of"),
        ("np4_rt1_bpv1+fast", {}, "there is no knob 'fast'"),
        ("np4_rt1_bpv1+wgmma+wgmma", {}, "given twice"),
        ("np4_rt1_bpv16", {}, "would have none of the 128 rows"),
        ("np8_rt2_bpv1", {}, "registers"),
        ("np8_rt1_bpv2", {"target": GPU_TARGETS["sm_89"]}, "bytes of shared memory"),
        ("np4_rt1_bpv1", {"inputs": F32}, "needs q, k and v in 16 bits"),
        ("np1_rt1_bpv1", {"target": GPU_TARGETS["gfx908"]}, "no matrix instruction"),
    ],
)
def test_a_refused_pin_says_why(pin, layer, reason):
    with pytest.raises(dw.PinRefused, match=reason):
        choices("gdn", pin=pin, **layer)


def test_decode_refuses_prefills_ids(simulator):
    with pytest.raises(dw.PinRefused, match="a configuration of prefill"):
        dw.decode(**make_call(simulator), config="np4_rt1_bpv1")


@pytest.mark.parametrize("target", GPU_TARGETS.values(), ids=list(GPU_TARGETS))
def test_every_target_has_a_choice_and_uses_its_matrix_instruction(target):
    for kind, inputs, conv in itertools.product(KINDS, (BF16, F16), (False, True)):
        for choice in choices(kind, target, inputs, conv=conv).values():
            assert id_of(choice).startswith("np" if target.matrix else "nw")
            assert ("not measured" in choice.reason) == (target.matrix is not None and target is not HOPPER)


def kernels_of(kind, target, size="many", dims=(128, 128), **fusion):
    chosen = choices(kind, target, dims=dims, **fusion)[size]
    return chosen.spec, planned(signature_of(request_of(kind, dims, **fusion), PREFILL), target, chosen, PREFILL)


@pytest.mark.parametrize(
    ("kind", "conv", "dims"), [("gdn", False, (40, 24)), ("gdn", True, (96, 192)), ("kda", True, (128, 128))]
)
def test_the_estimate_of_shared_memory_is_close_and_safe(kind, conv, dims):
    spec, kernels = kernels_of(kind, HOPPER, dims=dims, conv=conv)
    first = next(kernel for kernel in kernels if kernel.name.startswith(kind))
    assert 0 <= spec.shared_bytes - first.shared_bytes < 1024


@needs_ptxas
@pytest.mark.parametrize("size", ["long", "few", "many"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid
def test_auto_assembles_with_hardly_a_spill_and_no_serialised_products(tmp_path, kind, fused, size):
    """At the heads of Qwen3.5 and Kimi-Linear. Sixteen waves leave each 128 registers."""
    request = Request(kind, {"gdn": 16, "kda": 32}[kind], 32, 128, 128, F32, conv=fused, norm=fused)
    kernels = planned(signature_of(request, PREFILL), HOPPER, choices(kind, conv=fused, norm=fused)[size], PREFILL)
    report = ptxas_report(next(kernel for kernel in kernels if kernel.name.startswith(kind)), tmp_path)
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 32
    assert "Performance Loss" not in report


@pytest.mark.parametrize(("kind", "arch"), [("gdn", "gfx950"), ("kda", "gfx90a")])
@pytest.mark.slow
def test_an_f16_output_compiles_where_a_whole_wave_stores_one_value(tmp_path, kind, arch):
    flags = f"--prefill --inputs f16 --dims 32/16 --gate {kind} --arch {arch}"
    subprocess.run(
        [sys.executable, "-m", "deltawave", "compile", *flags.split(), "-o", tmp_path], check=True
    )  # LLVM aborts.


def test_a_manifest_is_enough_to_launch_any_rows_and_tokens(simulator, tmp_path):
    flags = "--prefill --gate kda --heads 2/4 --dims 32/16 --state f32 --conv --norm --activation silu"
    assert main(["compile", *flags.split(), "-o", str(tmp_path)]) == 0
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    kernels = kernels_for(request_of("kda", (32, 16), conv=True, norm=True), HOPPER, manifest["config"], PREFILL)
    counts = {"rows": 3, "rows + 2": 5, "tokens": 53, "slots": 7}

    def launch(gate, conv, norm, **tensors):
        tensors |= {"A_log": gate.A_log, "dt_bias": gate.dt_bias, "taps": conv.state, "conv_weight": conv.weight}
        tensors |= {"z": norm.z, "norm_weight": norm.weight}
        for name, entry in manifest["tensors"].items():
            if name not in tensors:
                dtype = {ours.value: theirs for ours, theirs in TORCH_TYPES.items()}.get(entry["type"], torch.int32)
                tensors[name] = torch.empty([counts.get(size, size) for size in entry["shape"]], dtype=dtype)
        for kernel, entry in zip(kernels, manifest["launches"], strict=True):
            units = {"fixed": 1, "per_row": counts["rows"], "per_16_tokens": counts["tokens"] // 16}
            pointed = [tensors[x["name"]] for x in entry["arguments"] if x["type"].startswith("*")]
            scalars = counts | {x["name"]: x["value"] for x in entry["arguments"] if "value" in x}
            assert entry["argument_bytes"] == struct.calcsize(kernel.arguments.format)
            grid = sum(units[unit] * groups for unit, groups in entry["grid"].items())
            simulate(kernel, grid, [(x.data_ptr(), x.nbytes) for x in pointed], scalars)
        return tensors["out"][None]

    call = make_prompts(simulator, [0, 33, 33, 50], 53, "kda", dims=(32, 16), conv=4, bias=False, norm="silu")
    check_prefill(call | {"has_initial_state": torch.tensor([True, False, True])}, launch)


@pytest.fixture
def table(tmp_path, monkeypatch):
    def use(change):
        document = json.loads((SHIPPED / "sm_90.json").read_text())
        change(document)
        (path := tmp_path / "table.json").write_text(json.dumps(document))
        monkeypatch.setenv("DELTAWAVE_TABLE", str(path))
        return path

    return use


def test_a_users_table_comes_first(table):
    table(lambda document: document["prefill_rows"][1].update(id="np2_rt2_bpv4"))
    assert id_of(choices("gdn")["few"]) == "np2_rt2_bpv4"


def test_a_table_without_prefill_rows_keeps_the_shipped_ones(table):
    shipped = choices("gdn")
    assert "gdn-prefill" not in read_table(table(lambda document: document.pop("prefill_rows"))).rows
    assert choices("gdn") == shipped


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda rows: rows.pop(), "need one for each size"),
        (lambda rows: rows.append(rows[0]), "the rows for gdn-prefill need one for each size"),
        (lambda rows: rows[0].update(id="nw4_wtk16_bpv1"), "prefill row 1: config"),
        (lambda rows: rows[1].update(id="np4_rt1_bpv1+pieces"), "pieces only where the size is 'long'"),
        (lambda rows: rows.insert(0, "np4_rt1_bpv1"), "prefill row 1: the field 'gate' is missing"),
    ],
)
def test_broken_prefill_rows(table, change, reason):
    with pytest.raises(ValueError, match=reason):
        read_table(table(lambda document: change(document["prefill_rows"])))


def test_explain_and_configs_agree(capsys):
    def output(command):
        assert main([*command.split(), "--prefill", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    explained, listed = output("explain --size few"), output("configs")
    assert explained["id"] == explained["sizes"]["few"] == id_of(choices("gdn")["few"])
    assert {name: explained[name] for name in listed[0]} in listed
    assert output("explain --conv --config nw4_wtk16_bpv1+conv_once")["dropped"] == ["conv_once"]
    assert output("explain --arch gfx942:sramecc+:xnack-") == output("explain --arch gfx942")
    assert output("configs --tiles") == [entry for entry in listed if not entry["knobs"]]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("explain --size few", "--size is given without --prefill"),
        ("explain --prefill --batch 2", "--batch is given with --prefill"),
        ("bench --prefill --prompts 8", "--prompts is '8'"),
        ("bench --prefill --prompts 999999x999999 --device cpu", "GiB of memory"),
        ("tune --prefill -o x --batch 2", "--batch is given with --prefill"),
        ("compile --heads 9999 -o x", "at most 1024"),
        ("compile --prefill --size long -o x", "which an export cannot"),
    ],
)
def test_a_command_refuses(capsys, command, cause):
    assert main(command.split()) == 1
    assert cause in capsys.readouterr().err
