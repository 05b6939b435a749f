"""The benchmarks of vLLM, on the CPU."""

import json
import subprocess
import sys

import pytest

from support.paths import ROOT
from support.vllm_server import environment, needs_vllm

pytestmark = [needs_vllm, pytest.mark.slow]


def run(folder, name, *flags, **options):
    options = {"enforce_eager": True, "gpu_memory_utilization": 0.1} | options
    command = [sys.executable, ROOT / "benchmarks" / name, *flags, "--options", json.dumps(options)]
    output = subprocess.check_output(command, env=environment(folder), text=True)
    stock, ours = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert (stock["engine"], ours["engine"]) == ("stock", "deltawave")
    return stock, ours


def test_the_engines_are_timed(tmp_path):
    flags = "f32", "--tiny", "--engines", "stock", "deltawave", "--batches", "2", "--steps", "3", "--rounds", "1"
    for result in run(tmp_path, "vllm_engine.py", *flags, kv_cache_memory_bytes=10**8):
        assert result["wall_ms"]["2"] > 0
        assert result["log_probability_error"] < 0.02


def test_the_first_token_is_timed(tmp_path):
    flags = "--tiny", "--prompts", "20", "--rounds", "1"
    stock, ours = run(tmp_path, "vllm_first_token.py", *flags, kv_cache_memory_bytes=10**8)
    assert min(stock["wall_ms"]["20"], ours["wall_ms"]["20"]) > 0
    assert ours["log_probability_difference"]["20"] < 0.02


def test_twice_as_many_short_requests_with_drafts_fit(tmp_path):
    stock, ours = run(tmp_path, "vllm_cache.py", "--contexts", "512", "--gib", "1", block_size=32)
    assert ours["scheduled"]["512"] > 2 * stock["scheduled"]["512"]
