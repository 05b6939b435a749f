"""Prefill's benchmark, and its sweep on a modelled GPU."""

import json
import shutil
from pathlib import Path

import pytest
from backends import HOPPER
from modelled_gpu import ModelledPrefillGpu

from deltawave.cli import main
from deltawave.dispatch.prefill import size_of
from deltawave.dispatch.table import read_table
from deltawave.runtime import devices
from deltawave.tuning.prefill import peers, sweep
from deltawave.tuning.prefill.workload import PromptWorkload
from deltawave.tuning.shapes import Prompts, layer
from deltawave.tuning.workload import Arm, WrongResult

SMALL = "bench --prefill --heads 1/2 --dims 16/16 --prompts 2x70 --rounds 1 --device cpu"


@pytest.mark.parametrize("flags", ["", "--gate kda --state bf16 --layout dv", "--conv --norm"])
def test_the_benchmark_checks_and_times_every_peer_that_it_can(capsys, flags):
    assert main([*SMALL.split(), *flags.split(), "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert 0 < result["error"] < 1e-2
    assert {peer["status"] for peer in result["peers"].values()} <= {"ok", "not installed", "no kernel for this shape"}
    assert (result["peers"]["transformers"]["us"] is None) == ("--conv" in flags)


def test_a_wrong_peer_is_reported_and_not_timed(capsys, monkeypatch):
    monkeypatch.setitem(peers.PEERS, "cpu", {"careless": lambda work: Arm(lambda number: work.v)})
    assert main(SMALL.split()) == 0
    assert "careless: failed: WrongResult: the output differs" in capsys.readouterr().out


def test_the_f32_run_that_checks_the_arms_is_itself_checked(cpu, monkeypatch):
    work = PromptWorkload(Prompts(layer("gdn", 1, 2, 16, 16), 1, 70), cpu)
    monkeypatch.setattr("deltawave.reference.prefill", lambda q, k, v, *rest, **options: v.double())
    with pytest.raises(WrongResult, match="in f32"):
        work.check(work.ours())


def test_the_sweeps_calls_are_of_the_sizes_that_they_stand_for():
    for processors in (48, 132, 304):
        for size, x in sweep.prompts_for("gdn", (128, 128), processors).items():
            assert size_of(x.rows, x.rows * x.length, x.shape.request.value_heads, processors) == size
            assert {"pieces" in each for each in sweep.candidates(x, HOPPER, size)} == {size == "long"}


def test_the_sweep_takes_the_fastest_right_tile_and_keeps_the_rest_of_the_table(tmp_path, monkeypatch, capsys):
    tiny = Prompts(layer("gdn", 1, 1), 1, 20)
    monkeypatch.setattr(devices, "open_device", ModelledPrefillGpu)
    monkeypatch.setattr(sweep, "prompts_for", lambda kind, *rest: dict.fromkeys(("long", "few", "many"), tiny))
    monkeypatch.setattr(sweep, "candidates", lambda *rest: [f"np{n}_rt1_bpv1" for n in (1, 2, 3)])
    path = shutil.copy(Path(__file__).with_name("data") / "table-format-1.json", tmp_path / "table.json")
    earlier = read_table(path)
    assert main(["tune", "--prefill", "-o", str(path), "--results", str(tmp_path), "--jobs", "1"]) == 0
    assert "np3_rt1_bpv1 wrong" in capsys.readouterr().out
    table = read_table(path)
    assert table.rows == earlier.rows
    assert {tile.preparers for tiles in table.prefill.values() for tile in tiles.values()} == {2}
