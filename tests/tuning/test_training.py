"""The benchmark of a forward and a backward pass."""

import json
from dataclasses import replace

import pytest

from deltawave.cli import main
from deltawave.kernels.prefill.family import PREFILL
from deltawave.ops import gated_delta_rule
from deltawave.runtime.interface import Runtime
from deltawave.tuning.peers.registry import PEERS
from deltawave.tuning.shapes import layer
from deltawave.tuning.workloads.base import WrongResult
from deltawave.tuning.workloads.training import Training

SMALL = "bench --train --heads 1/2 --dims 16/16 --prompts 2x40 --rounds 1 --device cpu"


@pytest.mark.parametrize("flags", ["", pytest.param("--gate kda --conv --norm", marks=pytest.mark.slow)])
def test_it_checks_and_times_every_peer_that_it_can(capsys, flags):
    assert main([*SMALL.split(), *flags.split(), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    (result,) = document["results"]
    assert (document["operation"], result["rows"], result["tokens"]) == ("training", 2, 40)
    assert 0 < result["error"] < 1e-2
    assert result["peers"]["transformers"]["status"] == ("no kernel for this shape" if flags else "ok")


@pytest.mark.parametrize(("flag", "memory"), [("--train", 8 << 20), ("--prefill", 3 << 20)])
def test_a_peer_that_would_exhaust_the_memory_is_left_out(capsys, monkeypatch, flag, memory):
    monkeypatch.setattr(Runtime, "memory_bytes", memory)
    assert main([*SMALL.replace("--train", flag).split(), "--gate", "kda"]) == 0
    assert "transformers: it needs about" in capsys.readouterr().out


def test_a_wrong_gradient_is_noticed_in_a_peer_and_in_ours(capsys, monkeypatch):
    def careless(work):
        right = work.ours()
        return type(right)(lambda n: right.call(n) | {"gradient of b": work.b})

    monkeypatch.setitem(PEERS, ("training", "cpu"), {"careless": careless})
    assert main(SMALL.split()) == 0
    assert "careless: failed: WrongResult: the gradient of b differs" in capsys.readouterr().out
    right = gated_delta_rule.gradients
    monkeypatch.setattr(gated_delta_rule, "gradients", lambda *x: (found := right(*x)) | {"a": 1.01 * found["a"]})
    assert main(SMALL.split()) != 0
    assert "the gradient of a differs" in capsys.readouterr().err


def test_gpu_peers_say_why_they_are_left_out(capsys, monkeypatch):
    monkeypatch.setitem(PEERS, ("training", "cpu"), PEERS["training", "nvidia"])
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert main([*SMALL.split(), "--json"]) == 0
    peers = json.loads(capsys.readouterr().out)["results"][0]["peers"]
    assert peers["FLA"] == {"us": None, "host_us": None, "peak_bytes": None, "status": "not installed"}
    assert peers["cuDNN"]["status"] == peers["FlashQLA"]["status"] == "no kernel for this shape"


def test_the_gradients_of_repeated_key_heads_are_checked_by_their_sum(cpu):
    work = Training(PREFILL, replace(layer("gdn", 1, 2, 16, 16), batch=2, tokens=40), cpu)
    found = (ours := work.ours()).call(0)
    repeated = found["gradient of k"][:, :, None].expand(-1, -1, 2, -1)
    assert work.check(replace(ours, call=lambda _: found | {"gradient of k": repeated / 2})) < 1e-2
    with pytest.raises(WrongResult, match="gradient of k"):
        work.check(replace(ours, call=lambda _: found | {"gradient of k": repeated}))


def test_each_arms_peak_memory_is_printed(cuda, capsys, monkeypatch):
    def wasteful(work):
        right = work.ours()
        return replace(right, call=lambda n: (work.b.new_empty(16 << 20), right.call(n))[1])

    for vendor in ("nvidia", "amd"):
        monkeypatch.setitem(PEERS, ("training", vendor), {"wasteful": wasteful})
    assert main(SMALL.replace("cpu", "cuda").replace("2x40", "2x4000").split()) == 0
    table = capsys.readouterr().out.split("Peak memory")[1].split("\n\n")[1]
    ours, theirs = map(int, table.split()[-2:])
    assert ours > 0
    assert theirs - ours == pytest.approx(64, abs=3)


@pytest.mark.parametrize("flag", ["--journal", "--state bf16", "--batch 2"])
def test_flags_that_it_would_ignore_are_refused(capsys, flag):
    assert main([*SMALL.split(), *flag.split()]) != 0
    assert "--train takes no" in capsys.readouterr().err
