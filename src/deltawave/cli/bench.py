"""`deltawave bench`."""

from __future__ import annotations

import contextlib
import re
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from deltawave.cli import options
from deltawave.cli.groups import FamilyFlags
from deltawave.cli.options import Decays, GateKind, StateLayout, StateType
from deltawave.cli.printing import counted, print_json, print_table, progress_bar
from deltawave.compiler.ir import DType
from deltawave.tuning.plot import claim_plot, plot
from deltawave.tuning.shapes import (
    BATCHES,
    MODELS,
    STATES,
    SUITE_BATCHES,
    SUITES,
    Shape,
    expand,
    heads_of,
    layer,
    tokens_of,
)

_PRESETS = {name: [shape] for name, shape in MODELS.items()} | SUITES
_CPU_BATCHES = 1, 16
_GPU_PROMPTS, _CPU_PROMPTS = ("1x8192", "8x1024", "1x512"), ("1x1024",)


def bench(
    kernels: FamilyFlags,
    train: Annotated[bool, typer.Option("--train", help="Time gated_delta_rule, forward and backward.")] = False,
    preset: Annotated[
        list[str] | None, typer.Option(help=f"A model or a suite; may be repeated: {', '.join(_PRESETS)}.")
    ] = None,
    gate: Annotated[GateKind | None, typer.Option(help="For a layer of your own. By default gdn.")] = None,
    heads: Annotated[str | None, typer.Option(metavar="HK/HV", help="Likewise. By default 16/32.")] = None,
    dims: Annotated[str | None, typer.Option(metavar="DK/DV", help="Likewise. By default 128/128.")] = None,
    state: Annotated[
        list[StateType] | None, typer.Option(help="May be repeated. By default bf16 and f32; for prefill, f32.")
    ] = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(min=1, help="May be repeated. By default 1 and 16, and on a GPU 128, or the suite's own."),
    ] = None,
    layout: options.Layout = StateLayout.DK,
    conv: options.Conv = False,
    norm: options.Norm = False,
    config: options.Pin = None,
    device: options.Device = None,
    rounds: Annotated[int, typer.Option(min=1, help="How many timings each median is of.")] = 15,
    peers: Annotated[bool, typer.Option(help="Time the other libraries that are installed.")] = True,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", parser=options.path, help="Also draw the result into this image.")
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
    prompts: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROWSxTOKENS",
            help="With --prefill or --train; may be repeated. 64x10-2000 is a ragged batch, of rows from 10 to 2000 "
            "tokens. By default 1x8192, 8x1024 and 1x512, or on a CPU 1x1024.",
        ),
    ] = None,
    decays: Annotated[
        Decays | None,
        typer.Option(help="Of those prompts: about -0.001 (slow), -0.8 (fast) or, by default, spread between them."),
    ] = None,
    tokens: options.Tokens = None,
    accepted: Annotated[int | None, typer.Option(min=1, help="Of those, how many stay. By default all.")] = None,
    depth: options.Depth = None,
) -> None:
    """Check a family's kernels against the reference, then time them beside each installed peer."""
    if train and (kernels != FamilyFlags() or config or state or batch or plot_path):
        raise ValueError("--train takes no family, --config, --state, --batch or --plot; --prompts gives its sizes")
    kernels = FamilyFlags(prefill=True) if train else kernels  # That is its forward pass.
    family, counts = kernels.chosen, kernels.journal_sizes(tokens, depth)
    kernels.only_for(lambda family: family.workload == "prompts", {"--prompts": prompts, "--decays": decays})
    kernels.only_for(lambda family: family.workload != "prompts", {"--batch": batch})
    kernels.only_for(lambda family: family.workload == "cycles", {"--accepted": accepted})
    kernels.only_for(lambda family: family.workload == "steps", {"--plot": plot_path})
    if force and not plot_path:
        raise ValueError("--force is given without --plot, which alone writes a file")
    if (accepted := accepted or counts["tokens"]) > counts["tokens"]:
        raise ValueError(f"--accepted is {accepted}; it needs to be at most --tokens, {counts['tokens']}")
    sizes, layers = list(map(_prompts, prompts or ())), _layers(preset, gate, heads, dims)
    layers = [
        x.with_request(layout=layout.value, conv=x.request.conv or conv, norm=x.request.norm or norm) for x in layers
    ]
    layers = [replace(x, tokens=counts["tokens"], accepted=accepted, depth=counts["depth"]) for x in layers]
    image = None if plot_path is None else claim_plot(plot_path, force)
    from deltawave.runtime.devices import open_device
    from deltawave.tuning.bench import measure, report
    from deltawave.tuning.workloads import WORKLOADS

    operation, work = ("training", "training") if train else (family.name, family.workload)
    runtime, workload, states = open_device(device), WORKLOADS[work], [DType(x.value) for x in state or ()]
    if family.workload == "prompts":
        each = sizes or list(map(_prompts, _GPU_PROMPTS if runtime.target.is_gpu else _CPU_PROMPTS))
        sized = [replace(x, **size, decays=(decays or Decays.MIXED).value) for x in layers for size in each]
        shapes = expand(sized, states or [DType.F32], ())
    else:
        shapes = expand(layers, states or STATES, batch or _batches(preset, runtime.target.is_gpu))
    for shape in shapes:
        workload.refuse_too_large(shape, runtime)
    results = []
    with contextlib.redirect_stdout(sys.stderr), progress_bar() as progress:  # Some peers print as they compile.
        task = progress.add_task("", total=len(shapes))
        for done, shape in enumerate(shapes):
            progress.update(task, description=workload.label(shape), completed=done, refresh=True)
            results.append(measure(family, shape, runtime, rounds=rounds, config=config, peers=peers, workload=work))
    document = report(operation, work, runtime, results)
    print_json(document) if as_json else _print(document, workload.method, workload.columns)
    if image is not None:
        plot(results, f"{family.name.capitalize()} on {runtime.name}", image)


def _prompts(text: str) -> dict[str, Any]:
    """The fields of a `Shape`."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX]\s*(?:([0-9]{1,9})\s*-\s*)?([0-9]{1,9})\s*", text)
    if match is None or not all(int(x) for x in match.groups("1")):
        raise ValueError(f"--prompts is {text!r}; it needs rows and tokens, such as 8x1024 or 64x10-2000")
    rows, shortest, longest = int(match[1]), int(match[2] or 0), int(match[3])
    if shortest and (rows < 2 or shortest >= longest):
        raise ValueError(f"--prompts is {text!r}; a ragged batch needs two rows or more, and the shorter length first")
    return {"batch": rows, "tokens": longest, "shortest": shortest or None}


def _batches(presets: list[str] | None, is_gpu: bool) -> Sequence[int]:
    own = {size for name in presets or () for size in SUITE_BATCHES.get(name.lower(), ())}
    return (sorted(own) or BATCHES) if is_gpu else _CPU_BATCHES


def _layers(presets: list[str] | None, gate: GateKind | None, heads: str | None, dims: str | None) -> list[Shape]:
    if not presets:
        sizes = *options.pair("--heads", heads or "16/32"), *options.pair("--dims", dims or "128/128")
        return [layer((gate or GateKind.GDN).value, *sizes)]
    if gate or heads or dims:
        raise ValueError("--preset fixes the gate, the heads and the dims; give it or them, not both")
    for name in presets:
        if name.lower() not in _PRESETS:
            raise ValueError(f"--preset is {name!r}; it needs to be one of {', '.join(_PRESETS)}")
    return list(dict.fromkeys(shape for name in presets for shape in _PRESETS[name.lower()]))


def _print(document: dict[str, Any], method: str, columns: Mapping[str, str]) -> None:
    results = document["results"]
    threads = f", {counted(document['threads'], 'thread')}" if "threads" in document else ""
    print(f"{document['operation'].capitalize()} on {document['device']}{threads}, in microseconds: {method}.")
    print("Every arm was checked.\n")
    _print_rows([_shape_cells(result) | _time_cells(result, columns) for result in results])
    if any(result.get("peak_bytes") for result in results):
        print("Peak memory beyond the inputs, in MiB, with the output and the gradients.\n")
        _print_rows([_shape_cells(result) | _memory_cells(result) for result in results])
    for x in document["summary"]:
        serial, peer = x["speedup_without_dependent_launch"], x["peer"] or "the fastest peer"
        line = f"{x['case']}: {x['speedup']:.2f}x {peer} (geometric mean), at worst {x['worst_speedup']:.2f}x"
        print(line + (f"; {serial:.2f}x without dependent launch" if serial else ""))
    arms = {"deltawave": results} | {
        name: [result["peers"][name] for result in results] for name in results[0]["peers"]
    }
    host = {name: times for name, each in arms.items() if (times := [x["host_us"] for x in each if x["host_us"]])}
    if host:
        print(
            "Host time of an eager call:", ", ".join(f"{name} {statistics.median(x):.1f}" for name, x in host.items())
        )
    for line in dict.fromkeys(f"{name}: {x['status']}" for name, each in arms.items() for x in each if not x["us"]):
        print(line)


def _print_rows(rows: Sequence[Mapping[str, str]]) -> None:
    headers = [header for header in rows[0] if any(row[header] != "-" for row in rows)]
    print_table(headers, ([row[header] for header in headers] for row in rows), left=2)
    print()


def _shape_cells(result: dict[str, Any]) -> dict[str, str]:
    return {
        "case": result["case"],
        "heads": heads_of(result["heads"], result["dims"]),
        **{name: str(result.get(name, "-")) for name in ("batch", "rows")},
        "tokens": tokens_of(result.get("shortest"), result["tokens"]) if "tokens" in result else "-",
        **{name: str(result.get(name, "-")) for name in ("decays", "accepted", "depth")},
    }


def _memory_cells(result: dict[str, Any]) -> dict[str, str]:
    arms = {"deltawave": result} | result["peers"]
    return {name: f"{x['peak_bytes'] / 2**20:.0f}" if x["peak_bytes"] else "-" for name, x in arms.items()}


def _time_cells(result: dict[str, Any], columns: Mapping[str, str]) -> dict[str, str]:
    def time(us: float | None) -> str:
        return "-" if us is None else f"{us:.2f}" if us < 1000 else f"{us:.0f}"

    return {
        "time": time(result["us"]),
        "GB/s": f"{result['gb_per_s']:.0f}" if "gb_per_s" in result else "-",
        **{heading: time(result[field]) for field, heading in columns.items()},
        **{
            name: "failed" if x["status"].startswith("failed") else time(x["us"]) for name, x in result["peers"].items()
        },
        "speedup": "-" if result["speedup"] is None else f"{result['speedup']:.2f}x",
    }
