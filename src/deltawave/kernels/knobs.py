"""Every knob, with its values and the requests whose code it changes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from deltawave.compiler.ir import F32
from deltawave.kernels.config import Config, Setting
from deltawave.kernels.spec import Spec


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[Setting, ...]
    """The first is the default. It leaves the code as it was before the knob existed, which keeps old ids valid."""
    effect: str
    needs: str
    applies: Callable[[Spec], bool]
    is_occupancy: bool = False
    """Its best value depends on the register count, so a table's value holds only at the table's head size."""


_FLAG = (False, True)
_HINT = ("default", "streaming")

# A knob may depend only on those above it.
KNOBS = {
    knob.name: knob
    for knob in (
        Knob(
            "interleave_cols",
            _FLAG,
            "a lane takes columns four at a time, so that neighbours' 16-byte accesses are adjacent",
            "an f32 state with DK contiguous, and WTK above 1",
            lambda spec: spec.request.state is F32 and spec.request.layout == "dk" and spec.tile.row_lanes > 1,
        ),
        Knob(
            "stream_rows",
            _FLAG,
            "finish and store each row before decaying the next, instead of taking all rows through each stage",
            "more than one access's worth of rows in a lane",
            lambda spec: spec.held_rows > (spec.row_run if spec.request.layout == "dv" else 1),
        ),
        Knob(
            "conv_once",
            _FLAG,
            "one thread per channel computes the conv and KDA's decay into shared memory, instead of each lane its own",
            "conv",
            lambda spec: spec.request.conv,
        ),
        Knob(
            "norm_gate_once",
            _FLAG,
            "the norm's weight times its gate joins what conv_once computes",
            "norm and conv_once",
            lambda spec: spec.request.norm and spec.config.has("conv_once"),
        ),
        Knob(
            "out_lds",
            _FLAG,
            "outputs meet in shared memory, and one thread per channel normalises and stores them",
            "norm, and a tile that does not loop over rows (one that does always works this way)",
            lambda spec: spec.request.norm and not spec.loops_over_rows,
        ),
        Knob("state_load_hint", _HINT, "mark the state's loads as not worth caching", "nothing", lambda spec: True),
        Knob("state_store_hint", _HINT, "mark the state's stores as not worth caching", "nothing", lambda spec: True),
        Knob(
            "prefetch",
            ("default", "state", "all"),
            "while the previous kernel drains, call the state, or the state and the inputs, into the L2 cache",
            "dependent launch",
            lambda spec: spec.target.dependent_launch,
        ),
        Knob(
            "cluster_taps",
            _FLAG,
            "a key head's workgroups form a cluster and shift its taps, instead of leaving them to a second launch",
            "conv, Hv above Hk, and a target whose clusters hold Hv/Hk workgroups",
            lambda spec: spec.request.conv and 1 < spec.request.group <= spec.target.max_cluster,
        ),
        Knob(
            "max_registers",
            (0, 64, 80, 96, 128, 168),
            "cap a lane's registers, so that more workgroups are resident",
            "an NVIDIA target, and a cap below the one that the workgroup's size sets",
            lambda spec: (
                spec.target.family == "nvidia"
                and int(spec.config.knobs["max_registers"]) * spec.threads < spec.target.workgroup_registers
            ),
            is_occupancy=True,
        ),
        Knob(
            "dpp_reduce",
            _FLAG,
            "lanes 4 and 8 apart meet through DPP mirrors, inside the addition, instead of through ds_swizzle",
            "an AMD target, WTK of 8 or more, and a state without DV contiguous",
            lambda spec: spec.target.family == "amd" and spec.tile.row_lanes >= 8 and spec.request.layout != "dv",
        ),
        Knob(
            "waves_per_eu",
            (0, 8, 7, 6, 5, 4, 3, 2),
            "cap a lane's registers, so that this many waves fit on a SIMD unit",
            "an AMD target, and more waves than the workgroup itself puts on each of its four SIMD units",
            lambda spec: spec.target.family == "amd" and 4 * int(spec.config.knobs["waves_per_eu"]) > spec.tile.waves,
            is_occupancy=True,
        ),
    )
}


def without_unread_knobs(spec: Spec) -> tuple[Spec, list[str]]:
    """The spec less the knobs that would not change its code, and their names."""
    dropped = []
    for knob in KNOBS.values():
        if spec.config.has(knob.name) and not knob.applies(spec):
            dropped.append(knob.name)
            spec = replace(spec, config=Config.of(spec.tile, spec.config.knobs | {knob.name: knob.values[0]}))
    return spec, dropped
