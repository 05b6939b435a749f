"""When kernels are compiled, and the cache that keeps them."""

import dataclasses
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import deltawave as dw
from deltawave.compiler import codegen
from deltawave.runtime import cache
from deltawave.runtime.devices import running_on

from support.backends import HOPPER, fresh
from support.kernels import store_kernel
from support.layers import BF16, all_same_bits, check, make_call, padded, run_on_a_copy


@pytest.mark.parametrize("fused", [{}, {"conv": 4, "norm": "silu"}], ids=["plain", "fused"])
@pytest.mark.parametrize("first_rows", [1, 70])
@pytest.mark.grid
def test_batch_length_and_pool_size_never_cause_a_compilation(backend, monkeypatch, first_rows, fused):
    runtime, layer = fresh(backend), {"heads": (1, 3), "dims": (128, 128), "inputs": BF16, **fused}
    with running_on(runtime):
        first = make_call(runtime, rows=first_rows, **layer)
        result = run_on_a_copy(first)
        monkeypatch.setattr(runtime, "_load", lambda kernel: pytest.fail(f"{kernel.name} was compiled"))
        for rows, tokens in ((1, ()), (2, (1,)), (17, ()), (50, ()), *([] if fused else [(3, (2,)), (1, (7,))])):
            call = make_call(runtime, rows=rows, tokens=tokens, **layer)
            dw.decode(**call)
            check(call | {"k": padded(call["k"], before=rows)})
        assert all_same_bits(run_on_a_copy(first), result)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("DELTAWAVE_CACHE_DIR", str(tmp_path / "my cache"))
    compiled, compile_kernel = [], codegen.compile_kernel
    monkeypatch.setattr(codegen, "compile_kernel", lambda kernel: compiled.append(kernel) or compile_kernel(kernel))
    return compiled


def test_a_kernel_is_compiled_once(compilations):
    assert cache.binary(store_kernel()) == cache.binary(store_kernel())
    assert len(compilations) == len(list(cache.directory().iterdir())) == 1


def test_all_that_changes_the_code_changes_the_key(compilations, monkeypatch):
    older = replace(HOPPER, llvm_cpu="sm_80")
    kernels = [store_kernel(0.0), store_kernel(-0.0), store_kernel(0.0, older), store_kernel(0.0, threads=64)]
    assert len({cache.binary(kernel) for kernel in kernels}) == 4
    monkeypatch.setattr(codegen, "LLVM_VERSION", (99, 0, 0))
    cache.binary(kernels[0])
    monkeypatch.setattr(cache, "source_digest", lambda package: "another release")
    cache.binary(kernels[0])
    assert len(compilations) == 6


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x.replace(b"st.", b"ld.")])
def test_a_damaged_entry_is_compiled_again_and_mended(compilations, damage):
    code = cache.binary(store_kernel())
    (entry,) = cache.directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cache.binary(store_kernel()) for _ in range(2)] == [code, code]
    assert len(compilations) == 2


def test_an_entry_under_another_kernels_name_is_not_believed(compilations):
    codes = [cache.binary(store_kernel(number)) for number in (1.0, 2.0)]
    first, second = cache.directory().iterdir()
    first.write_bytes(second.read_bytes())
    assert [cache.binary(store_kernel(number)) for number in (1.0, 2.0)] == codes


def test_mending_an_entry_writes_nothing_outside_the_cache(compilations, tmp_path):
    code = cache.binary(store_kernel())
    (entry,) = cache.directory().iterdir()
    entry.unlink()
    entry.symlink_to(notes := tmp_path / "notes")
    notes.write_text("mine")
    assert cache.binary(store_kernel()) == code
    assert notes.read_text() == "mine"


def test_a_cache_that_cannot_be_created_only_costs_time(compilations):
    cache.directory().write_text("a file is in the way")
    assert cache.binary(store_kernel()) == cache.binary(store_kernel())
    assert len(compilations) == 2


def test_a_write_that_fails_leaves_nothing_behind(compilations, monkeypatch):
    def read_only(path, target):
        raise PermissionError(path)

    monkeypatch.setattr(Path, "replace", read_only)
    assert b".entry store" in cache.binary(store_kernel())
    assert not list(cache.directory().iterdir())


def test_threads_compile_and_call_at_once(backend, compilations):
    runtime = fresh(backend)

    def work(seed):
        with running_on(runtime):
            for _ in range(5):
                check(make_call(runtime, dims=(16, 8 + seed % 2 * 8), seed=seed))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert len({kernel.text for kernel in compilations}) == len(compilations)


@pytest.mark.slow
def test_processes_share_an_empty_cache(cpu, compilations):
    script = "from support import backends, layers; layers.check(layers.make_call(backends.opened('cpu')))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    children = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(3)]
    assert [child.wait() for child in children] == [0, 0, 0]
    with running_on(runtime := fresh(cpu)):
        check(make_call(runtime))
    assert not compilations
    assert len(list(cache.directory().iterdir())) == 3  # The dense kernel, the general one and the key's.


THREAD_AFTER_MAIN = """
def work():
    threading.main_thread().join()
    layers.check(call)
    print("right")
threading.Thread(target=work).start()
"""
FORK_WHILE_COMPILING = """
compiling, binary = threading.Event(), cache.binary
cache.binary = lambda kernel: compiling.set() or binary(kernel)
threading.Thread(target=layers.run_on_a_copy, args=[call]).start()
compiling.wait()
if os.fork() == 0:
    signal.alarm(120)
    layers.check(layers.make_call(backends.opened("cpu"), rows=3))
    print("right", flush=True)
    os._exit(0)
os.wait()
"""
FORK_AFTER_THREADS = """
import os, signal, sys, torch, deltawave as dw
from deltawave.integrations import fla
torch.set_num_threads(2)
q, v = torch.randn(1, 600, 2, 128)[..., ::2], torch.randn(1, 600, 2, 64)
g, state = -torch.rand(1, 600, 2), torch.zeros(99, 2, 64, 64)
def work():
    dw.prefill(q, q, v, g, g, state)
    dw.decode(q[:, 0], q[:, 0], v[:, 0], g[:, 0], g[:, 0], state, journal=dw.Journal(state, key_heads=2))
    fla.chunk_gated_delta_rule(q[..., :60], q[..., :60], v[..., :60], g, g, initial_state=state[:1, :, 4:, 4:])
    fla.fused_recurrent_gated_delta_rule(q, q, v)
    print("right", flush=True)
work() if sys.argv[1] == "ours" else (torch.ones(1 << 20) + 1, print("right", flush=True))
if os.fork() == 0:
    signal.alarm(120)
    work()
    os._exit(0)
os.wait()
"""
FORK_DURING_A_FIRST_CALL = """
import os, signal, sys, threading, time, torch, deltawave as dw
reached, tensors = threading.Event(), (*torch.ones(3, 1, 1, 8), *torch.zeros(2, 1, 1), torch.zeros(1, 1, 8, 8))
def pause(frame, event, argument):
    if sys.argv[1] in (frame.f_globals.get("__name__"), frame.f_code.co_name):
        sys.setprofile(None), reached.set(), time.sleep(1)
threading.setprofile(pause)
threading.Thread(target=lambda: dw.decode(*tensors)).start()
assert reached.wait(120)
threading.setprofile(None)
if os.fork() == 0:
    signal.alarm(120)
    dw.decode(*tensors)
    print("right\\nright", flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize(
    "arguments",
    [
        (FORK_AFTER_THREADS, "ours"),
        (FORK_AFTER_THREADS, "torch's"),
        (FORK_DURING_A_FIRST_CALL, "llvmlite"),
        (FORK_DURING_A_FIRST_CALL, "_rules"),
    ],
    ids=["after our threads", "after torch's", "during an import", "within a cached property"],
)
def test_a_call_in_a_forked_child_finishes(arguments):
    result = subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True)
    assert result.stdout == "right\nright\n", result.stderr


@pytest.mark.parametrize("script", [THREAD_AFTER_MAIN, FORK_WHILE_COMPILING], ids=["after main", "fork"])
@pytest.mark.slow
def test_a_first_call_at_an_awkward_time(compilations, script):
    start = "import os, signal, threading; from support import backends, layers; from deltawave.runtime import cache\n"
    start += "call = layers.make_call(backends.opened('cpu'))\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, "-c", start + script], env=environment, capture_output=True, text=True)
    assert result.stdout == "right\n", result.stderr


def test_a_plan_keeps_no_tensor_alive(backend):
    call = make_call(backend, rows=11)
    dw.decode(**call)
    state = weakref.ref(call.pop("state"))
    assert state() is None


def test_a_known_call_allocates_its_output_and_nothing_else(cpu):
    call = make_call(cpu, conv=4, norm="silu", inputs=BF16)
    dw.decode(**call)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        out = dw.decode(**call)
    assert sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) == out.nbytes


@pytest.mark.parametrize("python", ["works", "is missing", "is another program"])
def test_a_kernel_that_finds_llvm_busy_gets_the_same_code_elsewhere(monkeypatch, tmp_path, python):
    kernel, started, run = store_kernel(), [], subprocess.run
    want = codegen.compile_kernel(kernel)
    names = {"works": sys.executable, "is missing": tmp_path / "python3", "is another program": tmp_path / "server"}
    monkeypatch.setattr(sys, "executable", str(names[python]))
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: started.append(args) or run(*args, **kwargs))
    monkeypatch.setattr(codegen, "usable_cores", lambda: 8)
    monkeypatch.setattr(codegen, "_LONG_TEXT", 0)
    with ThreadPoolExecutor(1) as thread:
        with codegen._lock:
            compiled = thread.submit(codegen.compile_kernel, kernel)
            done, _ = wait([compiled], timeout=60 if python == "works" else 0.5)
        assert compiled.result() == want
    assert bool(done) == (python == "works")
    assert bool(started) == (python != "is another program")


@pytest.mark.parametrize("oddity", ["start-up prints", "wrapper prints", "shadowed module", "bad entry", "no folder"])
def test_another_process_gives_the_same_code_whatever_surrounds_this_one(monkeypatch, tmp_path, oddity):
    arguments = store_kernel(), True
    want = codegen._generate(*arguments)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # A buffered `print` comes out after the code.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    if oddity == "start-up prints":
        Path("sitecustomize.py").write_text("print('hello')")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    elif oddity == "wrapper prints":
        (wrapper := tmp_path / "python").write_text(f'#!/bin/sh\necho hello\n"{sys.executable}" "$@"\necho goodbye\n')
        wrapper.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(wrapper))
    elif oddity == "shadowed module":
        Path("llvmlite.py").touch()
    elif oddity == "bad entry":
        sys.path.append("no\0folder")
    else:
        tmp_path.rmdir()
    assert codegen._in_another_process(*arguments) == want


def test_a_kernel_that_cannot_be_pickled_is_left_to_this_process():
    class Local(int):
        pass

    assert codegen._in_another_process(dataclasses.replace(store_kernel(), threads=Local(1)), True) is None
