"""The launches and the workspace of the backward pass in f32."""

from __future__ import annotations

import functools

from deltawave.compiler.ir import F32
from deltawave.compiler.targets import Target
from deltawave.kernels.backward.general import checkpoints
from deltawave.kernels.backward.general.recurrence import recurrence_kernel
from deltawave.kernels.backward.general.scratch import Layout
from deltawave.kernels.backward.last_passes import LastPasses
from deltawave.kernels.formula import ROWS, Formula
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Launch, Plan, Scalars, Scratch, Variant


def plan(signature: LayerSignature, target: Target, most_workgroups: int) -> Plan:
    return Plan({0: functools.partial(_variant, signature, target, most_workgroups)})


def _variant(signature: LayerSignature, target: Target, most_workgroups: int) -> Variant:
    request = signature.request
    heads, workgroups = request.value_heads, Formula.of("workgroups")
    last = LastPasses(signature, target, request.group, {"A_log": ROWS, "dt_bias": ROWS, "norm_weight": ROWS * heads})
    scratch = Scratch(F32, workgroups, (Layout(request, target).size,))
    workspace = last.workspace | {"scratch": scratch} | checkpoints.workspace(signature, most_workgroups)
    kernel = recurrence_kernel(signature.for_any_length(workspace).wired(last.direct), target)
    scalars: Scalars = {"workgroups": lambda rows, tokens: min(rows * heads, most_workgroups), **last.scalars}
    return Variant([Launch(kernel, workgroups), *last.launches], workspace, scalars)
