"""Random layers, and the one check of a call: its output, the slots it writes, and every other byte of its pools."""

import copy
from dataclasses import replace

import torch

import deltawave as dw
from deltawave.tuning.accuracy import head_error, limit

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def make_call(
    backend,
    kind="gdn",
    heads=(2, 4),
    dims=(32, 64),
    rows=2,
    tokens=(),
    inputs=F32,
    state=F32,
    weights=F32,
    gate="softplus",
    conv=0,
    bias=True,
    norm=None,
    seed=0,
):
    """The arguments of `decode`. The pool has 2B + 1 slots; reads and writes are disjoint, and one slot is neither."""
    generator = torch.Generator().manual_seed(seed)

    def random(dtype, *shape, scale=1.0, shift=0.0):
        return (shift + scale * torch.randn(shape, generator=generator)).to(dtype).to(backend.device)

    (key_heads, value_heads), (key_dim, value_dim), leading, slots = heads, dims, (rows, *tokens), 2 * rows + 1
    decays = (value_heads, key_dim) if kind == "kda" else (value_heads,)
    order = torch.randperm(slots, generator=generator).int().to(backend.device)
    call = {
        "q": random(inputs, *leading, key_heads, key_dim),
        "k": random(inputs, *leading, key_heads, key_dim),
        "v": random(inputs, *leading, value_heads, value_dim),
        "a": random(inputs, *leading, *decays),
        "b": random(inputs, *leading, value_heads),
        "state": random(state, slots, value_heads, value_dim, key_dim, scale=0.3),
        "read_indices": order[:rows],
        "write_indices": order[rows : 2 * rows],
    }
    if gate == "ready":
        call |= {"a": -call["a"].abs(), "b": call["b"].sigmoid()}
    else:
        rate, offset = random(weights, value_heads, scale=0.5), random(weights, *decays, shift=-1.0)
        call["gate"] = dw.Gate(rate, offset, lower_bound=-5.0 if gate == "bounded" else None)
    if conv:
        channels = 2 * key_heads * key_dim + value_heads * value_dim
        taps, weight = random(inputs, slots, channels, conv - 1), random(weights, channels, conv, scale=0.5)
        call["conv"] = dw.Conv(taps, weight, random(weights, channels, scale=0.5) if bias else None)
    if norm:
        z, weight = random(inputs, *leading, value_heads, value_dim), random(weights, value_dim, scale=0.2, shift=1.0)
        call["norm"] = dw.Norm(z, weight, activation=norm)
    return call


def indices(backend, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=backend.device)


def with_taps(call, taps):
    return call | {"conv": replace(call["conv"], state=taps)}


def pools_of(call):
    return {"state": call["state"]} | ({"taps": call["conv"].state} if call.get("conv") else {})


def by_column(tensor):
    """The same values, with the last axis but one contiguous."""
    return tensor.mT.contiguous().mT


def padded(tensor, before=0, step=1, after=0):
    """The same values as a view into a larger tensor of NaN, which spoils any result that reads outside the view."""
    length = tensor.shape[-1] * step
    around = tensor.new_full((*tensor.shape[:-1], before + length + after), torch.nan)
    return around[..., before : before + length : step].copy_(tensor)


def same_bits(x, y):
    as_integers = {2: torch.int16, 4: torch.int32}[x.element_size()]
    return x.dtype == y.dtype and torch.equal(x.view(as_integers), y.view(as_integers))


def run_on_a_copy(call, **changes):
    """The output and the pools after a call."""
    call = copy.deepcopy(call | changes)
    return [dw.decode(**call), *pools_of(call).values()]


def all_same_bits(xs, ys):
    return all(same_bits(x, y) for x, y in zip(xs, ys, strict=True))


def check(call, decode=dw.decode):
    """Run the call and compare it with the reference. Returns its output."""
    pools = pools_of(call)
    before = copy.deepcopy(pools)  # A deep copy keeps whole storages, and which views share them.
    exact = {name: pool.double() for name, pool in pools.items()}
    exact_call = call | {"state": exact["state"], "out": None}
    want = dw.reference.decode(**(with_taps(exact_call, exact["taps"]) if "taps" in exact else exact_call))
    got = decode(**call)

    assert got.dtype == call["v"].dtype
    for got_row, want_row in zip(*(_heads_by_row(call, x) for x in (got.reshape(want.shape), want)), strict=True):
        assert head_error(got_row, want_row) <= limit(got.dtype), "wrong output"
    written, state = _written_slots(call), pools["state"]
    assert head_error(state[written], exact["state"][written]) <= limit(state.dtype), "wrong state"
    if "taps" in pools:
        assert same_bits(pools["taps"][written], exact["taps"][written].to(pools["taps"].dtype)), "wrong taps"
    for name, pool in pools.items():
        before[name][written] = pool[written]
    for name, pool in pools.items():
        assert torch.equal(_all_bytes(pool), _all_bytes(before[name])), "a write outside the written slots"
    return got


def _heads_by_row(call, out):
    """Each row as `[1, heads, all its tokens]`. Tokens that belong to no row count as rows, which must be zero."""
    if call.get("cu_seqlens") is not None:
        rows = out.reshape(-1, *out.shape[-2:]).tensor_split(call["cu_seqlens"].tolist())
    else:
        rows = out if out.dim() == 4 else out[:, None]
    return [row.transpose(0, 1)[None] for row in rows]


def _written_slots(call):
    read, write, edges = (call.get(name) for name in ("read_indices", "write_indices", "cu_seqlens"))
    reads = range(len(call["q"]) if edges is None else len(edges) - 1) if read is None else read.tolist()
    pairs = zip(reads, reads if write is None else write.tolist(), strict=True)
    return [pair[1] for pair in pairs if min(pair) >= 0 and call.get("null_slot") not in pair]


def _all_bytes(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
