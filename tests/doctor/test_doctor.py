"""`deltawave doctor`, on a system that works and on several that do not."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from deltawave.cli import main
from deltawave.doctor import calls, child, libraries, machine
from deltawave.doctor.report import environment

CALLS = "decode", "prefill", "journal", "gradients", "mx"


def report(capfd, *arguments):
    status = main(["doctor", "--json", *arguments])
    document = json.loads(capfd.readouterr().out)
    assert (document["format"], document["ok"]) == (1, status == 0)
    return status, document, {name: check["status"] for name, check in document["checks"].items()}


def test_a_system_that_works(hardware, capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setenv("HF_TOKEN", "not for a report")
    status, document, statuses = report(capfd, "--device", hardware.device)
    assert status == 0, document
    assert {statuses[name] for name in ("system", "torch", "llvm", "device", "cache", *CALLS)} == {"ok"}
    # An NVIDIA GPU's host may lack what only AMD needs.
    assert statuses["linker"] in (("ok", "unused") if hardware.target.family == "nvidia" else ("ok",))
    assert document["versions"]["llvmlite"] == metadata.version("llvmlite")
    assert document["checks"]["device"]["facts"]["target"] == hardware.target.name
    assert 0 < document["checks"]["prefill"]["facts"]["errors"]["output"] < 1e-2
    assert document["environment"]["ROCM_PATH"] == "~/rocm"
    assert "not for a report" not in str(document)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("{root}/ada", "~"),
        ("{root}/ada:{root}/ada/rocm", "~:~/rocm"),
        ("Permission denied: '{root}/ada'", "Permission denied: '~'"),
        ("{root}/disk/ada/.venv", "~/.venv"),
        ("{root}/adam/x {root}/ada.old /mnt{root}/ada/x", "{root}/adam/x {root}/ada.old /mnt{root}/ada/x"),
    ],
)
def test_the_home_folder_is_not_named(monkeypatch, tmp_path, value, shown):
    (tmp_path / "ada").symlink_to(tmp_path / "disk" / "ada")
    monkeypatch.setenv("HOME", f"{tmp_path}/ada/")
    monkeypatch.setenv("ROCM_PATH", value.format(root=tmp_path))
    assert environment()["ROCM_PATH"] == shown.format(root=tmp_path)


def test_a_torch_that_cannot_be_imported(capfd, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['torch'] = None; sys.modules['transformers'] = None"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, document, statuses = report(capfd)
    assert (status, statuses["torch"], statuses["llvm"], statuses["transformers"]) == (1, "failed", "ok", "unused")
    assert {statuses[name] for name in ("device", *CALLS)} == {"skipped"}
    assert "ModuleNotFoundError" in document["checks"]["torch"]["facts"]["traceback"]


def test_a_probe_that_crashes_or_hangs_is_a_finding(monkeypatch):
    process = child.Child()
    crashed = process.ask("builtins:exec", "import os; os.write(1, b'memory fault'); os.kill(os.getpid(), 9)")
    assert (crashed.status, crashed.facts) == ("failed", {"output": "memory fault"})
    assert crashed.summary.startswith("it crashed: Killed")
    assert process.ask("deltawave.doctor.finding:Finding", "ok", "it goes on").summary == "it goes on"
    monkeypatch.setattr(child, "TIMEOUT", 0.1)
    assert process.ask("signal:pause").summary == "it gave no answer in 0.1 s"


@pytest.mark.parametrize(
    ("probe", "function", "spoil"),
    [
        ("decode", "our_decode", lambda out: out * torch.nan),
        ("prefill", "our_prefill", lambda out: out * 1.02),
        ("journal", "our_decode", lambda out: out.roll(1, 1)),
        ("gradients", "gated_delta_rule", lambda both: (both[0], both[1].detach())),
        ("mx", "dequantize", lambda out: out * 1.001),
    ],
)
def test_each_check_sees_a_wrong_result(cpu, monkeypatch, probe, function, spoil):
    monkeypatch.setattr(calls, "open_device", lambda name: cpu)
    real = getattr(calls, function)
    monkeypatch.setattr(calls, function, lambda *args, **kwargs: spoil(real(*args, **kwargs)))
    finding = getattr(calls, probe)("cpu")
    assert finding.status == "failed"
    json.dumps(finding.facts, allow_nan=False)


def test_a_cache_that_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DELTAWAVE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "each process compiles anew" in machine.cache(None).summary


@pytest.mark.parametrize(
    ("version", "status", "words"), [("5.16.1", "unused", "5.17 or later"), ("6.0", "ok", "tries")]
)
def test_what_it_says_of_transformers(monkeypatch, version, status, words):
    pytest.importorskip("transformers.cache_utils")
    monkeypatch.setattr("transformers.__version__", version)
    finding = libraries.transformers(None)
    assert (finding.status, words in finding.summary) == (status, True)


@pytest.mark.parametrize(
    ("engine", "variables", "words"),
    [
        ("vllm", {}, "DELTAWAVE_PLUGINS is not set"),
        ("sglang", {"DELTAWAVE_PLUGINS": "off"}, "DELTAWAVE_PLUGINS is not set"),
        ("vllm", {"DELTAWAVE_PLUGINS": "1", "VLLM_PLUGINS": ""}, "VLLM_PLUGINS does not list"),
        ("vllm", {"DELTAWAVE_PLUGINS": "1", "VLLM_PLUGINS": "other, deltawave"}, "VLLM_PLUGINS does not list"),
        ("sglang", {"DELTAWAVE_PLUGINS": "1", "SGLANG_PLUGINS": "other"}, "SGLANG_PLUGINS does not list"),
    ],
)
def test_an_engine_that_would_not_load_the_plugin(monkeypatch, engine, variables, words):
    monkeypatch.setattr(libraries, "_is_installed", lambda package: True)  # All this is decided before any import.
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    finding = getattr(libraries, engine)(None)
    assert (finding.status, words in finding.summary) == ("unused", True)


WINDOWS = """
import concurrent.futures.thread, os, sys, sysconfig
import llvmlite.binding, numpy, torch, typer
sysconfig.get_config_vars()  # It finds them by the platform's name.
sys.platform = "win32"
del os.register_at_fork, os.fork

import deltawave as dw
import deltawave.mx
from deltawave.cli import main

x, g, state = torch.ones(1, 2, 1, 8), torch.ones(1, 2, 1), torch.ones(1, 1, 8, 8)
for call in (
    lambda: dw.decode(x, x, x, g, g, state),
    lambda: dw.prefill(x, x, x, g, g, state),
    lambda: dw.gated_delta_rule(x, x, x, g, g),
    lambda: dw.Journal(state, key_heads=1),
    lambda: dw.mx.quantize(x, "e4m3"),
    lambda: dw.simulate("gfx950"),
):
    try:
        call()
    except ValueError as refusal:
        print(refusal)
sys.exit(main(["doctor"]))
"""


def test_on_windows_it_and_every_call_say_so():
    result = subprocess.run([sys.executable, "-c", WINDOWS], capture_output=True, text=True)
    lines, refusal = result.stdout.splitlines(), "deltawave does not support Windows; it needs Linux"
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    assert [refusal in line for line in lines[:7]] == [True] * 7
    assert lines[6].split()[:2] == ["system", "failed"]
