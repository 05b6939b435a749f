"""Prefill's benchmark, and its sweep on a modelled GPU."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from deltawave.cli import main
from deltawave.dispatch.table import read_table
from deltawave.kernels.config import Config
from deltawave.kernels.prefill.family import PREFILL
from deltawave.ops.prefill import prefill
from deltawave.runtime import devices
from deltawave.tuning.peers.chains import chain
from deltawave.tuning.peers.recurrences import Recurrence
from deltawave.tuning.peers.registry import PEERS
from deltawave.tuning.shapes import layer
from deltawave.tuning.workloads.base import Arm, WrongResult
from deltawave.tuning.workloads.prompts import Prompts

from support.backends import HOPPER
from support.kernels import choices_for, signature_of
from support.modelled_gpu import ModelledPrefillGpu, start_workers_with_torch_loaded
from support.paths import DATA

SMALL = "bench --prefill --heads 1/2 --dims 16/16 --prompts 2x70 --rounds 1 --device cpu"


@pytest.mark.parametrize("flags", ["", "--gate kda --state bf16 --layout dv", "--conv --norm"])
def test_the_benchmark_checks_and_times_every_peer_that_it_can(capsys, flags):
    assert main([*SMALL.split(), *flags.split(), "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert 0 < result["error"] < 1e-2
    assert {peer["status"] for peer in result["peers"].values()} <= {"ok", "not installed", "no kernel for this shape"}
    assert (result["peers"]["transformers"]["us"] is None) == ("--conv" in flags)


def test_a_wrong_peer_is_reported_and_not_timed(capsys, monkeypatch):
    monkeypatch.setitem(PEERS, ("prompts", "cpu"), {"careless": lambda work: Arm(lambda number: work.v)})
    assert main(SMALL.split()) == 0
    assert "careless: failed: WrongResult: the output differs" in capsys.readouterr().out


def test_a_ragged_batch_is_timed_beside_each_peer_that_takes_it_and_the_others_say_why_not(capsys, monkeypatch):
    def by_decays(work):
        def run(q, k, v, decay, beta):
            state = work.initial.clone()
            return prefill(q, k, v, decay.log(), beta, state, cu_seqlens=work.edges, l2norm=False), state

        return Recurrence(run, takes_decay=True)

    absent = PEERS["prompts", "nvidia"] | PEERS["prompts", "cpu"]
    monkeypatch.setitem(PEERS, ("prompts", "cpu"), absent | {"one": chain(by_decays), "two": chain(by_decays)})
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert main([*SMALL.replace("2x70", "5x3-70").split(), "--decays", "slow", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    (result,), speedups = document["results"], {x["peer"]: x["speedup"] for x in document["summary"]}
    assert (result["rows"], result["shortest"], result["tokens"], result["decays"]) == (5, 3, 70, "slow")
    assert {result["peers"][name]["status"] for name in absent} == {"not installed", "no kernel for this shape"}
    assert speedups[None] == min(speedups["one"], speedups["two"])


def test_a_ragged_batch_has_both_extremes_and_the_same_rows_in_every_release():
    lengths = replace(layer("gdn", 1, 1), batch=64, shortest=10, tokens=2000).lengths
    assert (len(lengths), min(lengths), max(lengths), sum(lengths)) == (64, 10, 2000, 72423)
    assert replace(layer("gdn", 1, 1), batch=2, shortest=1, tokens=900).lengths == [1, 900]


def test_an_error_in_a_short_row_does_not_hide_among_long_ones(cpu):
    work = Prompts(PREFILL, replace(layer("gdn", 1, 2, 16, 16), batch=2, shortest=1, tokens=400), cpu)
    ours = work.ours()
    with pytest.raises(WrongResult, match="output"):
        work.check(Arm(lambda number: torch.cat([1.03 * (out := ours.call(number))[:1], out[1:]])))


@pytest.mark.parametrize(
    "flags", ["--prefill --prompts 1x3-70", "--prefill --prompts 2x70-70", "--prefill --prompts 2x0-9", "--decays slow"]
)
def test_prompts_and_decays_that_mean_nothing_are_refused(capsys, flags):
    assert main(["bench", *flags.split()]) == 1
    assert flags.split()[-2] in capsys.readouterr().err


@pytest.mark.parametrize(("decays", "ends"), [("mixed", (-1, -1e-3)), ("slow", (-1e-3, -1e-3)), ("fast", (-0.8, -0.8))])
@pytest.mark.parametrize("gate", ["ready", "softplus", "bounded"])
def test_the_decays_are_as_named_whatever_makes_them(cpu, decays, ends, gate):
    shape = replace(layer("kda", 8, 8, 16, 16), tokens=200, decays=decays, lower_bound={"bounded": -5.0}.get(gate))
    work = Prompts(PREFILL, shape.with_request(conv=gate != "ready"), cpu)
    g = work.a
    if gate != "ready":
        gain, a = work.parts["gate"].A_log.exp()[:, None], work.a + work.parts["gate"].dt_bias
        g = -5 * (gain * a).sigmoid() if gate == "bounded" else -gain * torch.nn.functional.softplus(a)
    for mean, end in zip(g.mean(0).aminmax(), ends, strict=True):
        assert 0.5 < mean / end < 2.5


def test_the_f32_run_that_checks_the_arms_is_itself_checked(cpu, monkeypatch):
    work = Prompts(PREFILL, replace(layer("gdn", 1, 2, 16, 16), tokens=70), cpu)
    monkeypatch.setattr("deltawave.reference.prefill", lambda q, k, v, *rest, **options: v.double())
    with pytest.raises(WrongResult, match="in f32"):
        work.check(work.ours())


@pytest.mark.parametrize("size", PREFILL.band_names)
def test_the_sweeps_calls_are_of_the_sizes_that_they_stand_for(size):
    for processors in (48, 132, 304):
        (shape,) = Prompts.to_sweep([layer("gdn", 1, 2)], size, processors)
        signature, choices = signature_of(shape.request, PREFILL), choices_for(shape.request, family=PREFILL)
        band = PREFILL.selector(signature, choices, processors)(shape.batch, shape.batch * shape.tokens)
        assert choices[band].limit == {"few": "long"}.get(size, size)  # They differ only in being cut.
        assert {config.has("pieces") for config in PREFILL.seeds(signature, HOPPER, size)} == {size == "long"}


@pytest.mark.slow
def test_the_sweep_takes_the_fastest_right_tile_and_keeps_the_rest_of_the_table(tmp_path, monkeypatch, capsys):
    start_workers_with_torch_loaded(monkeypatch)
    monkeypatch.setattr(devices, "open_device", ModelledPrefillGpu)
    monkeypatch.setattr(Prompts, "to_sweep", lambda *arguments: [replace(layer("gdn", 1, 1), tokens=20)])
    monkeypatch.setattr("deltawave.tuning.search.Search._defaults", lambda search: [])
    monkeypatch.setattr(PREFILL, "seeds", lambda *arguments: [Config((n, 1, 1)) for n in (1, 2, 3)])
    path = shutil.copy(DATA / "format-1" / "table.json", tmp_path / "table.json")
    earlier = read_table(path)
    flags = "--case", "gdn-prefill", "-o", str(path), "--results", str(tmp_path), "--jobs", "1"
    assert main(["tune", "--prefill", *flags]) == 0
    assert "np3_rt1_bpv1 wrong" in capsys.readouterr().out
    rows = dict(read_table(path).rows)
    assert [band.config.tile for band in rows.pop("gdn-prefill")] == [(2, 1, 1)] * 3
    assert rows == earlier.rows
