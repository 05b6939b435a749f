"""Format 1 of all that users store, as release 0.1.0 wrote it. The tuning table is in `dispatch/test_defaults.py`."""

import json
import pickle

import pytest
import torch

from deltawave import mx
from deltawave.cli import main
from deltawave.dispatch.ids import format_id, has_tile_of, parse_id
from deltawave.kernels.decode.family import DECODE
from deltawave.kernels.prefill.family import PREFILL
from deltawave.tuning.results import Results

from support.layers import same_bits
from support.paths import DATA

FOLDER = DATA / "format-1"


def lines(name):
    return [json.loads(line) for line in (FOLDER / name).read_text().splitlines()]


def test_ids():
    for entry in lines("ids.jsonl"):
        family = DECODE if has_tile_of(DECODE, entry["id"]) else PREFILL
        config = parse_id(family, entry["id"])
        assert {"id": format_id(family, config), "tile": list(config.tile), "knobs": config.knobs} == entry


def test_sweep_results():
    header, *records = lines("sweep.jsonl")
    results = Results(DECODE, FOLDER / "sweep.jsonl", header["device"], header["shapes"], records[0]["code"])
    assert [results.get(record["key"]) for record in records] == records


def fields(document, path=""):
    if isinstance(document, dict):
        return {x for key, value in document.items() for x in (f"{path}.{key}", *fields(value, f"{path}.{key}"))}
    return {x for item in document for x in fields(item, path)} if isinstance(document, list) else set()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("bench", "--batch 2"),
        ("bench-prefill", "--prefill --prompts 2x70"),
        ("bench-journal", "--batch 2 --journal --tokens 4 --accepted 3"),
    ],
)
def test_the_benchmarks_json_keeps_every_field(capsys, name, flags):
    assert main(f"bench --device cpu --heads 2/4 --dims 16 --state f32 --rounds 1 --json {flags}".split()) == 0
    stored, new = json.loads((FOLDER / f"{name}.json").read_text()), json.loads(capsys.readouterr().out)
    assert fields(stored) <= fields(new)
    assert new["format"] == 1


@pytest.mark.parametrize(
    ("name", "flags"), [("manifest", ""), ("manifest-prefill", "--prefill --gate kda --arch gfx950")]
)
def test_a_program_that_launches_by_a_manifest_can_launch_a_new_export(tmp_path, name, flags):
    (stored,) = lines(f"{name}.json")
    (tmp_path / "manifest.json").write_text(json.dumps(stored))
    flags += f" --heads 1/2 --dims 32/64 --conv --norm --config {stored['config']}"
    assert main(["compile", "-o", str(tmp_path), *flags.split()]) == 0
    new = json.loads((tmp_path / "manifest.json").read_text())
    assert fields(stored) <= fields(new)
    assert (new["format"], new["tensors"]) == (1, stored["tensors"])
    if name == "manifest":
        for field in ("symbol", "grid", "block", "arguments"):
            assert [x[field] for x in new["launches"]] == [x[field] for x in stored["launches"]]
    assert to_supply(new) == to_supply(stored)


def to_supply(manifest):
    """What a program must know by name: the grids' terms, and the arguments that come without a value."""
    arguments = {(x["name"], x["type"]) for y in manifest["launches"] for x in y["arguments"] if "value" not in x}
    return arguments | {term for launch in manifest["launches"] for term in launch["grid"]}


def test_a_journal(cpu):
    stored = torch.load(FOLDER / "journal.pt", weights_only=False)
    journal = stored["journal"]
    assert (journal.depth, journal.pending().tolist()) == (4, [0, 3])
    journal.rollback(torch.tensor([1, 0]), torch.tensor([1, 9]))  # Its null slot is 0.
    journal.flush()
    torch.testing.assert_close(stored["pools"], stored["after_two_of_its_three_tokens"])


def test_a_quantized_tensor(cpu):
    stored = pickle.loads((FOLDER / "quantized.pickle").read_bytes())
    assert same_bits(mx.dequantize(stored["quantized"]), stored["values"])
