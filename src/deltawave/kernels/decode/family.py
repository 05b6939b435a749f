"""Decode as a kernel family."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from deltawave.compiler.ir import BF16
from deltawave.compiler.targets import AMD_TARGETS, Target
from deltawave.kernels.config import Config, Setting
from deltawave.kernels.conv.step import key_shift_kernel
from deltawave.kernels.decode.cpu import kernel as cpu
from deltawave.kernels.decode.gpu import kernel as gpu
from deltawave.kernels.decode.knobs import KNOBS
from deltawave.kernels.decode.spec import TILE_AXES, Spec, Tile, is_masked, legal_specs, refusal
from deltawave.kernels.family import Choice, Family, Measured
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Launch, Plan, Variant
from deltawave.kernels.prefill import passes

_USUAL_KNOBS: dict[str, Setting] = dict.fromkeys(
    ("interleave_cols", "stream_rows", "conv_once", "out_lds", "cluster_taps", "dpp_reduce"), True
) | {"prefetch": "all"}
_LANE_ELEMENTS = range(16, 129)
_MAX_HELD_ELEMENTS = 96 * 192
"""Of a head that one workgroup keeps in its registers, beside the conv state, from token to token."""


class DecodeFamily(Family[Spec]):
    name, workload, climb = "decode", "steps", (3, 2, 2, 1)
    axes, knobs = TILE_AXES, KNOBS
    operands = "out", "read_indices", "write_indices"
    case_fields = "gate", "fused", "state_bits"

    def refusal(self, signature: LayerSignature, target: Target, config: Config) -> str | None:
        request = signature.request
        return refusal(request.recurrence if _is_token_loop(signature) else request, target, Tile(*config.tile))

    def spec(self, signature: LayerSignature, target: Target, config: Config) -> Spec:
        """In a loop over tokens, a tile that does not hold the whole head leaves conv and norm to prefill's passes."""
        recurrence = Spec(signature.request.recurrence, target, config)
        if _is_token_loop(signature) and (recurrence.tile.parts > 1 or recurrence.loops_over_rows):
            return recurrence
        return Spec(_request(signature), target, config)

    def case_of(self, signature: LayerSignature) -> str:
        """Arithmetic bounds a fused loop whatever its state's type, and the 16-bit tiles sum over fewer lanes."""
        request = _request(signature)
        request = replace(request, state=BF16) if request.fused and _is_token_loop(signature) else request
        return super().case_of(replace(signature, request=request))

    def adapt(self, signature: LayerSignature, target: Target, rows: Measured) -> tuple[list[Config], str | None]:
        request, configs = _request(signature), list(rows.configs)
        if is_fused_loop := request.fused and _is_token_loop(signature):
            configs = [configs[-1].but(cluster_taps=True, interleave_cols=True, stream_rows=True)] * len(configs)
        is_lent = target.family == "amd" and rows.target != target.name
        if is_lent:  # Narrower waves come in greater number, so that a lane's load stays.
            factor = AMD_TARGETS[rows.target].wave_size // target.wave_size
            configs = [Config((x.tile[0] * factor, *x.tile[1:]), x.settings) for x in configs]
        if objection := next(filter(None, (_objection(request, target, x) for x in configs)), None):
            configs = _by_footprint(request, target, rows.head_size, configs)
        as_measured = (request.key_dim, request.value_dim) == rows.head_size and request.layout == "dk"
        if is_lent or not as_measured or is_fused_loop:
            configs = [x.but(**{name: 0 for name, knob in KNOBS.items() if knob.is_occupancy}) for x in configs]
        # A lane's own conv takes registers that the footprint does not count.
        return [x if as_measured else x.but(conv_once=True) for x in configs], objection

    def plan(
        self, signature: LayerSignature, target: Target, choices: Sequence[Choice], *, dense: bool, processors: int
    ) -> Plan:
        """There is a variant for dense inputs in each band, and a general one. All give the same bits."""
        is_loop = _is_token_loop(signature)
        launch = functools.partial(passes.token_by_token if is_loop else _one_kernel, target=target)
        bands = [functools.partial(launch, signature, choice.spec) for choice in choices]
        # Without conv and norm the general kernel takes any number of tokens, so several need no other.
        general = functools.partial(
            launch, (signature if signature.request.fused else signature.several).general, choices[-1].spec
        )
        limits = passes.LIMITS if is_loop else ()
        if not is_loop and signature.tokens == "uniform":
            dense, bands = False, [functools.partial(launch, signature.single, choice.spec) for choice in choices]
        return (
            Plan(dict(enumerate(bands)), self.selector(signature, choices, processors), [general], limits)
            if dense
            else Plan({0: general}, kin=bands, limits=limits)
        )

    def seeds(self, signature: LayerSignature, target: Target, band: str | None) -> Iterable[Config]:
        specs = legal_specs(signature.request, target)
        likely = [x for x in specs if x.fits_registers and x.columns <= 16 and x.rows * x.columns in _LANE_ELEMENTS]
        return (spec.config.but(**_USUAL_KNOBS) for spec in likely or specs)

    def describe(self, spec: Spec) -> str:
        held = f", {spec.held_rows} rows at a time" if spec.loops_over_rows else ""
        masked = ", masked at the head's edges" if is_masked(spec.request, spec.target) else ""
        second = "; a second launch shifts the conv state of q and k" if spec.defers_key_shift else ""
        return f"{spec.threads} threads, each with {spec.rows} x {spec.columns} of the state{held}{masked}{second}"

    def rounding(self, spec: Spec) -> object:
        return spec.request.fused, spec.rounding

    def has_bands(self, target: Target) -> bool:
        return target.family == "nvidia"


def _is_token_loop(signature: LayerSignature) -> bool:
    """If so, the call is planned as a prefill that goes token by token."""
    return (
        (signature.request.fused and signature.tokens != "one") or signature.has_snapshots or not signature.pool.loads
    )


def _request(signature: LayerSignature) -> Request:
    """What the default tile is chosen for."""
    request = signature.request
    is_too_large = request.key_dim * request.value_dim > _MAX_HELD_ELEMENTS
    return request.recurrence if is_too_large and _is_token_loop(signature) else request


def _one_kernel(signature: LayerSignature, spec: Spec | None, target: Target) -> Variant:
    request, rows = signature.request, signature.grid_rows
    if spec is None:
        return Variant([Launch(cpu.decode_kernel(signature, target), rows * cpu.tasks_per_row(request))])
    launches = [Launch(gpu.decode_kernel(signature, spec), rows * spec.groups_per_row)]
    if spec.defers_key_shift:
        launches.append(Launch(key_shift_kernel(signature, target), rows * request.key_heads))
    return Variant(launches)


def _objection(request: Request, target: Target, config: Config) -> str | None:
    if request.layout == "dv":
        return "it was measured with DK contiguous"
    if reason := refusal(request, target, Tile(*config.tile)):
        return reason
    return None if Spec(request, target, config).fits_registers else "a lane's row outgrows its registers"


def _by_footprint(request: Request, target: Target, head_size: tuple[int, int], configs: list[Config]) -> list[Config]:
    """The tiles that fit the registers and coalesce, with a lane's load as near as can be to the measured one."""

    def nearest(candidates: Iterable[Spec], config: Config) -> Tile:
        measured = Tile(*config.tile)
        elements = math.prod(head_size) / (measured.parts * measured.waves * target.wave_size)

        def distance(spec: Spec) -> tuple[float, ...]:
            load, size = math.log(spec.rows * spec.columns / elements), math.log(spec.tile.waves / measured.waves)
            return not spec.fits_registers, spec.scatter, spec.columns, abs(load), abs(size)

        return min(candidates, key=distance).tile

    specs = legal_specs(request, target)
    row_lanes = nearest(specs, configs[-1]).row_lanes  # One value for all, so that the bits agree.
    alike = [spec for spec in specs if spec.tile.row_lanes == row_lanes]
    return [Config.of(nearest(alike, config), config.knobs) for config in configs]


DECODE = DecodeFamily()
