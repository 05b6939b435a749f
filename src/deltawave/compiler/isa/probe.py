"""Asking LLVM, and then an assembler, whether a target has an intrinsic.

LLVM answers no by aborting, so it runs in a child process. Its yes is not enough either: it encodes some instructions
for targets that lack them, and only the assembler objects.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from deltawave.compiler import code_object
from deltawave.compiler.isa.intrinsics import PREFIX, Intrinsic
from deltawave.compiler.isa.table import LLVM_MAJOR, Finding, Findings, known_targets
from deltawave.compiler.targets import Target

_TIMEOUT = 120
_NOT_SELECTED = re.compile(r"Cannot select(: intrinsic %[\w.]+)?")
_NOT_ASSEMBLED = re.compile(r"error: (instruction not supported on this GPU).*\n\s*(\w+)")
_COMPILE = """
import sys
import llvmlite.binding as llvm
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
triple, cpu, features = sys.argv[1:]
machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, reloc="pic", codemodel="small")
module = llvm.parse_assembly(sys.stdin.read())
module.data_layout = str(machine.target_data)
module.verify()
print(machine.emit_assembly(module))
"""


def probe_all(intrinsics: Iterable[Intrinsic]) -> Findings:
    """On every target that this LLVM knows."""
    code_object.assemble(b"", next(iter(known_targets())))  # Without an assembler, fail before any probe runs.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
        jobs = {row.name: {x.name: threads.submit(probe, row, x) for x in known_targets()} for row in intrinsics}
    return {name: {target: job.result() for target, job in by_target.items()} for name, by_target in jobs.items()}


def probe(intrinsic: Intrinsic, target: Target) -> Finding:
    if intrinsic.sample and (finding := _assemble(intrinsic.sample, target)).status != "ok":
        return finding
    command = [sys.executable, "-P", "-c", _COMPILE, target.triple, target.llvm_cpu, target.llvm_features]
    try:
        child = subprocess.run(
            command, input=_source(intrinsic, target), capture_output=True, text=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return Finding("probe_error", f"LLVM took more than {_TIMEOUT} s")
    if child.returncode or child.stderr:
        if refusal := _NOT_SELECTED.search(child.stderr):
            return Finding("absent", f"LLVM: {refusal[0]}")
        return Finding("probe_error", _gist(child.stderr) or f"LLVM ended with status {child.returncode}")
    if PREFIX in child.stdout:  # A name that LLVM does not know compiles, as a call to a function.
        return Finding("probe_error", f"LLVM {LLVM_MAJOR} has no such intrinsic")
    if ".amdhsa_kernel probe" not in child.stdout:  # LLVM drops a function whose features the target lacks.
        return Finding("probe_error", "LLVM emitted no kernel")
    return _assemble(child.stdout, target)


def _assemble(text: str, target: Target) -> Finding:
    try:
        code_object.assemble(text.encode(), target)
    except code_object.ToolFailed as failure:
        if refusal := _NOT_ASSEMBLED.search(str(failure)):
            return Finding("absent", f"assembler: {refusal[2]}: {refusal[1]}")
        return Finding("probe_error", _gist(str(failure)))
    return Finding("ok")


def _source(intrinsic: Intrinsic, target: Target) -> str:
    """A kernel that loads the operands and stores the result, all volatile, so that nothing folds away."""
    lines, arguments, types = [], [], []
    for number, operand in enumerate(intrinsic.operands):
        immediate = re.fullmatch(r"(\w+) (-?\d+|true|false)", operand)
        if not immediate:
            lines.append(f"%x{number} = load volatile {operand}, ptr addrspace(1) %memory")
        types.append(immediate[1] if immediate else operand)
        arguments.append(operand if immediate else f"{operand} %x{number}")
    function = f"{intrinsic.result} @{PREFIX}{intrinsic.name}"
    call = f"call {function}({', '.join(arguments)})"
    stored = [f"%y = {call}", f"store volatile {intrinsic.result} %y, ptr addrspace(1) %memory"]
    return "\n".join(
        [
            f'target triple = "{target.triple}"',
            f"declare {function}({', '.join(types)})",
            "define amdgpu_kernel void @probe(ptr addrspace(1) %memory) {",
            *lines,
            *([call] if intrinsic.result == "void" else stored),
            "ret void }",
            '!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 600}',
        ]
    )


def _gist(errors: str) -> str:
    """The message, without the traceback that Python puts before it."""
    message = re.split(r"^\w*Error: ", errors, flags=re.MULTILINE)[-1]
    return " ".join(message.split())[:200]
