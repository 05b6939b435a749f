"""LLVM, through llvmlite: a kernel in; PTX, a code object or an object file out."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from deltawave.compiler import code_object
from deltawave.compiler.amdgpu.lowering import AmdgpuLowering
from deltawave.compiler.cpu import CpuLowering
from deltawave.compiler.ir import Kernel
from deltawave.compiler.lowering import Lowering
from deltawave.compiler.nvptx.lowering import NvptxLowering
from deltawave.compiler.targets import Target, cpu_target
from deltawave.processes import usable_cores

LLVM_VERSION: tuple[int, ...] = llvm.llvm_version_info

_LOWERINGS: dict[str, type[Lowering]] = {"nvidia": NvptxLowering, "amd": AmdgpuLowering, "cpu": CpuLowering}
_LONG_TEXT = 100_000
"""So long a kernel takes about twice as long to compile as Python takes to start."""
_CHILD = f"""
import sys
sys.path.append(sys.argv[1])
import llvmlite
sys.path.insert(-1, sys.argv[2])
from {__name__} import _answer_parent
_answer_parent()
"""
"""Its arguments are the folders of our llvmlite and our deltawave, each of which may hold a copy of the other."""
_START = b"\0code\0"
"""A child's pickled answer follows it. A wrapper or a preloaded library may print before and after."""
_lock = threading.Lock()  # LLVM's global context serves one thread at a time.
_lowering = threading.Lock()  # In turn, so that LLVM and the driver can start on one kernel while the next is lowered.
_engines: list[Any] = []  # An engine owns its code, which may be running in any thread until the process ends.


@functools.cache
def host_target() -> Target:
    return cpu_target(llvm.get_process_triple(), llvm.get_host_cpu_name(), dict(llvm.get_host_cpu_features()))


def llvm_ir(kernel: Kernel) -> str:
    lowering = _LOWERINGS[kernel.target.family](kernel)
    lowering.define_entry()
    return str(lowering.module)


def compile_kernel(kernel: Kernel, *, assembly: bool = False) -> bytes:
    """What the target's runtime loads: PTX, a linked code object or a relocatable one (its text, with `assembly`)."""
    target, as_text = kernel.target, assembly or kernel.target.family == "nvidia"
    is_worth_a_process = len(kernel.text) > _LONG_TEXT and usable_cores() > 2 and (_lowering.locked() or _lock.locked())
    code = (_in_another_process(kernel, as_text) if is_worth_a_process else None) or _generate(kernel, as_text)
    return code_object.link(code) if target.family == "amd" and not assembly else code


def _generate(kernel: Kernel, as_text: bool) -> bytes:
    with _lowering:
        text = llvm_ir(kernel)
    with _lock:
        machine, data_layout, options = _back_end(kernel.target)
        module = llvm.parse_assembly(text)
        module.data_layout = data_layout
        module.verify()
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        code: bytes = machine.emit_assembly(module).encode() if as_text else machine.emit_object(module)
    return code


def _in_another_process(kernel: Kernel, as_text: bool) -> bytes | None:
    """`_generate`, since Python and llvmlite each serve one thread at a time. None on failure, for us to say why."""
    if not Path(sys.executable or "").name.startswith("python"):  # A program that embeds it would start again.
        return None
    folders = [Path(file).parents[2] for file in (llvm.__file__, __file__)]
    # Isolated, since `sys.path` and the working folder may by now lead to other modules than this process imported.
    command = [sys.executable, "-I", "-S", "-B", "-c", _CHILD, *map(str, folders)]
    unpicklable = pickle.PickleError, AttributeError, TypeError
    with contextlib.suppress(OSError, subprocess.CalledProcessError, EOFError, *unpicklable):
        question = pickle.dumps((dataclasses.replace(kernel), as_text))  # Less what it has cached.
        done = subprocess.run(command, input=question, capture_output=True, check=True)
        code: bytes = pickle.loads(done.stdout.partition(_START)[2])
        return code
    return None


def _answer_parent() -> None:
    sys.stdout.buffer.write(_START + pickle.dumps(_generate(*pickle.load(sys.stdin.buffer))))


def load_host_function(code: bytes, name: str) -> int:
    """Map an object file into this process, and return a function's address."""
    with _lock:
        engine = _engine("")
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return int(engine.get_function_address(name))


def load_host_ir(text: str, name: str) -> int:
    """Compile LLVM IR into this process, and return a function's address."""
    with _lock:
        engine = _engine(text)
        engine.finalize_object()
        return int(engine.get_function_address(name))


def _engine(text: str) -> Any:
    module = llvm.parse_assembly(text)
    module.verify()
    _engines.append(engine := llvm.create_mcjit_compiler(module, _machine(host_target())))
    return engine


@functools.cache
def _back_end(target: Target) -> tuple[Any, str, Any]:
    machine, options = _machine(target), llvm.create_pipeline_tuning_options(speed_level=1)
    # Kernels arrive vectorised and, on a GPU, unrolled: LLVM's own attempts at either only cost time.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    return machine, str(machine.target_data), options


def _machine(target: Target) -> Any:
    _initialise()
    as_library = {"reloc": "pic", "codemodel": "small"} if target.family == "amd" else {}
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.llvm_cpu, features=target.llvm_features, opt=2, jit=not target.is_gpu, **as_library
    )


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
