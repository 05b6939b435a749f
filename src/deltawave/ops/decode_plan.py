"""From a checked decode to its plan. Each planner also compiles all that a change of batch or length could need."""

from __future__ import annotations

from dataclasses import replace

from deltawave.dispatch.journal import band_of, choose_journal
from deltawave.dispatch.select import check_cpu_pin, choose, for_batch
from deltawave.kernels.journal.launches import journal_launch
from deltawave.kernels.journal.spec import JournalSpec
from deltawave.kernels.launches import decode_launches
from deltawave.kernels.prefill.launches import Pipeline, Route, Stage, cpu_stages, cpu_workspace
from deltawave.kernels.request import LayerSignature
from deltawave.kernels.rows import grid_rows
from deltawave.kernels.spec import Spec
from deltawave.ops import checks
from deltawave.ops.layer import LayerCall
from deltawave.ops.plan import Arrangement, Plan
from deltawave.ops.staged_plan import for_any_length, plan_stages, refuse_too_long, stages_of, with_workspace


def plan_decode(layer: LayerCall, pin: str | None, validate: bool) -> Plan:
    checks.instance("config", pin, str)
    checks.instance("validate", validate, bool, optional=False)
    call, dense = layer.arrange()
    if not call.runtime.target.is_gpu:
        check_cpu_pin(pin)
    if layer.journal is not None:
        return _with_journal(call, dense, pin)
    fused_run = dense.request.fused and not _has_one_token(call, dense)
    if fused_run or layer.snapshots is not None or not layer.convention.loads:
        refuse_too_long(call)
        signature = _for_several(dense)
        return _in_gpu_stages(call, signature, pin) if call.runtime.target.is_gpu else _in_cpu_stages(call, signature)
    return _in_one_kernel(call, dense, pin)


def _in_one_kernel(call: Arrangement, dense: LayerSignature, pin: str | None) -> Plan:
    """There is one for dense inputs in each range of batch sizes, and a general one. All give the same bits."""
    request, target = dense.request, call.runtime.target
    general = replace(dense if request.fused else _for_several(dense), operands=call.operands(dense=False))
    specs: list[Spec | None] = [None]
    chosen = None
    if target.is_gpu:
        choices = choose(request, target, pin)
        specs, chosen = [choice.spec for choice in choices], for_batch(choices, call.rules.rows).spec
    family = [*((dense, spec) for spec in specs), (general, specs[-1])]
    if call.runtime.compiles_ahead:
        call.runtime.load([kernel for member in family for kernel, _ in decode_launches(*member, target)])
    is_dense = call.is_dense and (dense.tokens == "ragged" or call.rules.tokens == 1)
    launches = decode_launches(*((dense, chosen) if is_dense else family[-1]), target)
    return Plan(call, [(kernel, per_row * grid_rows(dense, call.rules.rows)) for kernel, per_row in launches])


def _in_cpu_stages(call: Arrangement, signature: LayerSignature) -> Plan:
    """Prefill's, which on the CPU are in f32 throughout."""
    runtime, is_dense = call.runtime, call.is_dense
    call = with_workspace(call, signature, cpu_workspace(signature.request))

    def stages(dense: bool) -> list[Stage]:
        return cpu_stages(for_any_length(call, signature, dense=dense), runtime.target)

    if runtime.compiles_ahead:
        runtime.load([stage.kernel for dense in (True, False) for stage in stages(dense)])
    return plan_stages(call, signature, stages(is_dense))


def _in_gpu_stages(call: Arrangement, signature: LayerSignature, pin: str | None) -> Plan:
    """Prefill's stages in f32: the conv, the taps, the recurrence token by token, and the norm."""
    request, runtime, is_dense = signature.request, call.runtime, call.is_dense
    q, k, v = (call.views[name].dtype for name in "qkv")
    route = Route.of(request, (q, k, v), None, chunked=False)
    choices = choose(route.recurrence, runtime.target, pin)
    call = with_workspace(call, signature, Pipeline(route, choices[-1].spec).workspace)

    def stages(dense: bool, spec: Spec) -> list[Stage]:
        return stages_of(Pipeline(route, spec), for_any_length(call, signature, dense=dense), runtime.target)

    general = False, choices[-1].spec
    if runtime.compiles_ahead:
        runtime.load([x.kernel for member in [*((True, x.spec) for x in choices), general] for x in stages(*member)])
    chosen = (True, for_batch(choices, call.rules.rows).spec) if is_dense else general
    return plan_stages(call, signature, stages(*chosen))


def _with_journal(call: Arrangement, dense: LayerSignature, pin: str | None) -> Plan:
    """Dense inputs have a kernel for one token and one for several, in each band of heads. Others share one."""
    request, target = dense.request, call.runtime.target

    def bands(signature: LayerSignature) -> list[tuple[LayerSignature, JournalSpec | None]]:
        if not target.is_gpu:
            return [(signature, None)]
        layer = request, target, dense.depth, call.views["out"].dtype
        specs = choose_journal(*layer, several=signature.tokens != "one", keys=call.views["keys"].dtype, pin=pin)
        return [(signature, spec) for spec in specs]

    several = _for_several(dense)
    chosen = general = bands(replace(several, operands=call.operands(dense=False)))[-1]
    if call.runtime.compiles_ahead:
        call.runtime.load([journal_launch("decode", *x, target)[0] for x in (*bands(dense), *bands(several), general)])
    if call.is_dense:
        band = band_of(call.rules.rows * request.value_heads) if target.is_gpu else 0
        chosen = bands(dense if _has_one_token(call, dense) else several)[band]
    kernel, per_row = journal_launch("decode", *chosen, target)
    return Plan(call, [(kernel, per_row * grid_rows(dense, call.rules.rows))])


def _has_one_token(call: Arrangement, signature: LayerSignature) -> bool:
    return signature.tokens != "ragged" and call.rules.tokens == 1


def _for_several(signature: LayerSignature) -> LayerSignature:
    return replace(signature, tokens="uniform") if signature.tokens == "one" else signature
