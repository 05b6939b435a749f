"""`deltawave tune`, on a modelled GPU."""

import json
import shutil
import time

import pytest
from backends import HOPPER
from modelled_gpu import ModelledGpu, with_a_corrupted_reference

from deltawave import reference
from deltawave.cli import main
from deltawave.compiler.ir import BF16
from deltawave.dispatch.select import choose, for_batch
from deltawave.dispatch.table import read_table
from deltawave.kernels.request import Request
from deltawave.runtime import devices
from deltawave.tuning.results import Results
from deltawave.tuning.workers import Crash, Workers

CASE = "gdn-plain-16"
SMALL = ["--heads", "1/2", "--dims", "8/64", "--batch", "1", "--batch", "4", "--jobs", "1"]


def tune(folder, *arguments, gpu=ModelledGpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "open_device", gpu)
        patch.setattr(reference, "decode", reference.decode)
        return main(["tune", "-o", str(folder / "table.json"), "--results", str(folder), *SMALL, *arguments])


def records(folder, case=CASE):
    return {record.get("key"): record for record in map(json.loads, (folder / f"{case}.jsonl").open())}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    assert tune(folder, "--case", CASE) == 0
    return folder


@pytest.fixture
def folder(swept, tmp_path):
    """The finished sweep's results, without its table."""
    shutil.copy(swept / f"{CASE}.jsonl", tmp_path)
    return tmp_path


def test_the_sweep_finds_the_best_and_dispatch_loads_it(swept, monkeypatch):
    monkeypatch.setenv("DELTAWAVE_TABLE", str(swept / "table.json"))
    choices = choose(Request("gdn", 4, 4, 8, 64, BF16), HOPPER)
    specs = [for_batch(choices, batch).spec for batch in (2, 3)]
    assert [(spec.threads, spec.config.knobs["max_registers"]) for spec in specs] == [(32, 96), (64, 96)]
    assert not any("hint" in knob for spec in specs for knob in spec.config.knobs)
    assert read_table(swept / "table.json").measured[CASE]["worst_ratio_to_best"] == 1


def test_crashes_and_wrong_results_are_survived_reported_and_never_timed(swept, folder, capsys):
    for cap, failure in ((64, "crashed"), (80, "wrong: the output differs")):
        tried = [record for key, record in records(swept).items() if f"max_registers={cap}" in str(key)]
        assert tried
        assert all(record["failure"].startswith(failure) and "us" not in record for record in tried)
    assert tune(folder, "--case", CASE) == 0
    assert "max_registers=64" in capsys.readouterr().out


def test_an_interrupted_sweep_resumes_without_repeating_itself(swept, folder):
    path = folder / f"{CASE}.jsonl"
    *kept, torn, _ = path.read_text().splitlines(keepends=True)
    path.write_text("".join(kept) + torn[:20])
    assert tune(folder, "--case", CASE) == 0
    assert path.read_text().splitlines(keepends=True)[: len(kept) + 2] == [*kept, torn[:20] + "\n", torn]
    assert read_table(folder / "table.json").rows == read_table(swept / "table.json").rows


def test_shards_take_their_own_cases_and_the_last_writes_the_table(folder, capsys):
    both = "--case", CASE, "--case", "kda-plain-16"
    assert tune(folder, *both, "--shard", "1/2", "--json") == 0
    assert json.loads(capsys.readouterr().out)["missing"] == ["kda-plain-16"]
    assert [path.name for path in folder.iterdir()] == [f"{CASE}.jsonl"]
    assert tune(folder, *both, "--shard", "2/2", "--json") == 0
    assert list(map(str, read_table(folder / "table.json").rows)) == [CASE, "kda-plain-16"]

    (folder / "kda-plain-16.jsonl").unlink()
    assert tune(folder, "--case", CASE) == 0
    assert len(read_table(folder / "table.json").rows) == 2  # Tuning one case again keeps the others.


def test_a_corrupted_reference_fails_the_sweep(tmp_path, capsys):
    assert tune(tmp_path, "--case", CASE, gpu=with_a_corrupted_reference) == 1
    assert "no configuration ran and matched the reference" in capsys.readouterr().err
    assert not (tmp_path / "table.json").exists()


def test_another_sweeps_results_are_left_alone(folder, capsys):
    before = (folder / f"{CASE}.jsonl").read_bytes()
    assert tune(folder, "--case", CASE, "--batch", "9") == 1
    assert "holds another sweep: its shapes" in capsys.readouterr().err
    assert (folder / f"{CASE}.jsonl").read_bytes() == before


def test_a_file_that_is_no_table_is_not_replaced(folder, capsys):
    (folder / "table.json").write_text("my notes")
    assert tune(folder, "--case", CASE) == 1
    assert "cannot read the tuning table" in capsys.readouterr().err
    assert (folder / "table.json").read_text() == "my notes"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_results_of_format_1(tmp_path, encoding):
    lines = [
        '{"format": 1, "device": "G"}',
        '{"key": "nw1_wtk8_bpv1", "us": [2.5]}',
        '{"key": "x", "failure": "y"}',
        "",
    ]
    (tmp_path / "results").write_bytes("\r\n".join(lines).encode(encoding))
    results = Results(tmp_path / "results", {"device": "G"})
    assert (results.get("nw1_wtk8_bpv1")["us"], results.failures) == ([2.5], {"x": "y"})


def test_a_worker_that_hangs_is_ended():
    with pytest.raises(Crash, match=r"no answer in 0\.1 s"):
        Workers(ModelledGpu, 1, timeout=0.1).call(time.sleep, 1000)
