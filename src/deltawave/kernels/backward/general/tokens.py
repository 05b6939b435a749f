"""What a token goes through alone, in reverse: the norm, the l2norm and the gate."""

from __future__ import annotations

from deltawave.compiler.control import when
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.values import as_value, scalar_argument, select
from deltawave.kernels.backward import slopes
from deltawave.kernels.backward.general.scratch import CHUNK, Factors, Gradients
from deltawave.kernels.backward.general.sweep import announce, gate_parameters
from deltawave.kernels.backward.operands import SHARES
from deltawave.kernels.backward.workgroup import Line, each_line
from deltawave.kernels.layer.chunk import Chunk


def take_gradients(chunk: Chunk, x: Factors, d: Gradients) -> None:
    """From the call's `d_out` to the gradients of the recurrence's outputs."""
    args = chunk.head.args
    values, scale = Line(args.request.value_dim), scalar_argument("scale", F32)
    for i in each_line(CHUNK):
        head, present = chunk[i := as_value(i, I32)], chunk.has(i)
        announce(chunk, i, *SHARES.values(), "d_a", "d_b")
        d_o = values.load(head["d_out"])
        if args.request.norm:
            o, weight = values.load(x.outputs[i]) * scale, values.load(args["norm_weight"])
            z = values.load(head["z"])
            d_o, d_z, d_weight = slopes.through_norm(args, o, z, weight, d_o, lambda x, y: values.sum(x * y))
            values.store(head["d_z"], d_z, present)
            values.add_to(d.norm_weight[i], d_weight, present)
        values.store(d.outputs[i], select(present, d_o * scale, 0.0))


def give_gradients(chunk: Chunk, x: Factors, d: Gradients) -> None:
    """Those of a and b, and this value head's share of those of the convolved q, k and v."""
    args = chunk.head.args
    keys, values, decays, scalar = map(Line, (args.request.key_dim, args.request.value_dim, args.request.decays, 1))
    for i in each_line(CHUNK):
        head = chunk[i := as_value(i, I32)]
        announce(chunk, i - CHUNK, "d_out", "z", "d_z")
        with when(chunk.has(i)):
            for name, units, d_units, scales in (("q", x.q, d.q, x.q_scales), ("k", x.k, d.k, x.k_scales)):
                unit, d_x = keys.load(units[i]), keys.load(d_units[i])
                if args.signature.l2norm:
                    d_x = scales[i].load() * (d_x - unit * keys.sum(unit * d_x))
                keys.store(head[SHARES[name]], d_x)
            values.store(head[SHARES["v"]], -values.load(d.with_k[i]))
            d_beta = values.sum(values.load(d.updates[i]) * values.load(x.residuals[i]))
            scalar.store(head["d_b"], d_beta * slopes.beta(head, head["b"].load()))
            d_g = keys.load(d.k_to_end[i])
            d_a = d_g = d_g if args.request.kind == "kda" else keys.sum(d_g)
            if parameters := gate_parameters(chunk, decays):
                d_a, d_rate = slopes.through_gate(head, d_g, decays.load(head["a"]), *parameters)
                decays.add_to(d.dt_bias[i], d_a)
                scalar.add_to(d.A_log[i], decays.sum(d_rate))
            decays.store(head["d_a"], d_a)
