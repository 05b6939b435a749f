"""`deltawave explain`."""

from __future__ import annotations

from deltawave.cli import options
from deltawave.cli import prefill as of_prefill
from deltawave.cli.options import GateKind, StateLayout, StateType
from deltawave.cli.printing import config_entry, print_json
from deltawave.dispatch.ids import CPU_ID, format_id
from deltawave.dispatch.select import Choice, check_cpu_pin, choose, for_batch
from deltawave.kernels.knobs import KNOBS
from deltawave.kernels.spec import is_masked


def explain(
    arch: options.Arch = "sm_90",
    gate: options.Gate = GateKind.GDN,
    heads: options.Heads = "16/32",
    dims: options.Dims = "128/128",
    state: options.State = StateType.BF16,
    layout: options.Layout = StateLayout.DK,
    conv: options.Conv = False,
    norm: options.Norm = False,
    config: options.Pin = None,
    batch: options.Batch = None,
    as_json: options.Json = False,
    prefill: options.Prefill = False,
    size: options.Size = None,
) -> None:
    """Show the configuration that a layer runs, and why. It needs no GPU."""
    request, target = options.request_of(gate, heads, dims, state, layout, conv, norm), options.gpu_target(arch)
    options.check_operation(prefill, of_prefill={"--size": size}, of_decode={"--batch": batch})
    if target is None:
        check_cpu_pin(config)
        reason = "the CPU's schedule has neither tiles nor knobs"
        return print_json(config_entry(None) | {"reason": reason}) if as_json else print(f"{CPU_ID}: {reason}")
    if prefill:
        by_size = of_prefill.choices(request, target, config)
        choice = by_size[size.value if size else "many"]
        if as_json:
            sizes = {name: each.id for name, each in by_size.items()}
            return print_json(of_prefill.entry(choice) | {"reason": choice.reason, "sizes": sizes})
        return print("\n".join(of_prefill.describe(choice, by_size)))
    choices = choose(request, target, config)
    chosen = for_batch(choices, batch)
    if as_json:
        batches = [{"max_batch": choice.max_batch, "id": format_id(choice.spec.config)} for choice in choices]
        entry = config_entry(chosen.spec.config, chosen.dropped)
        return print_json(entry | {"reason": chosen.reason, "batches": batches})
    return print("\n".join(_describe(chosen, choices)))


def _describe(chosen: Choice, choices: tuple[Choice, ...]) -> list[str]:
    spec = chosen.spec
    held = f", {spec.held_rows} rows at a time" if spec.loops_over_rows else ""
    masked = ", masked at the head's edges" if is_masked(spec.request, spec.target) else ""
    lines = [
        format_id(spec.config),
        f"  source   {chosen.reason}",
        "  tile     NW {}, WTK {}, BPV {}".format(*spec.tile) + f": {spec.threads} threads, each with "
        f"{spec.rows} x {spec.columns} of the state{held}{masked}",
        *(f"  knob     {name}: {KNOBS[name].effect}" for name in spec.config.knobs),
    ]
    for name in chosen.dropped:
        as_measured = ", and in a table the head size and layout of its measurement" * KNOBS[name].is_occupancy
        lines.append(f"  dropped  {name}: it needs {KNOBS[name].needs}{as_measured}")
    if spec.defers_key_taps:
        lines.append("  launches two: the second shifts the taps of q and k")
    for choice in choices if len(choices) > 1 else ():
        reach = "larger" if choice.max_batch is None else f"up to {choice.max_batch}"
        lines.append(f"  batch    {reach}: {format_id(choice.spec.config)}")
    return lines
