"""A stage of the pipeline: the shared memory in which one chunk is prepared, consumed and normalised."""

from __future__ import annotations

from deltawave.compiler.ir import BF16, F16, F32, I32, DType
from deltawave.compiler.shared_tile import BLOCK, RUN, SharedTile
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, as_value, concat, select
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec

_SPARE = {"k": 2, "q": 1}
"""KDA's q and k may be f32 until they are decayed. Half of each run then lies in one of the last two subtiles."""


class Stage:
    """Inputs arrive where they will be needed, and are converted in place. The output takes the place of v."""

    def __init__(self, spec: ChunkSpec, number: Index) -> None:
        self._spec, count = spec, spec.stages
        self.keys = SharedTile.shared("keys", count, len(spec.subtiles), spec.blocks)(number)
        self.solved = SharedTile.shared("solved", count, 2, 1)(number)
        """T above M, and their high parts left of their low ones."""
        self.scales = Tensor.shared("scales", F32, count, spec.stage_scales, CHUNK)[number]
        """What each token's q, and then its k, has yet to be multiplied by; in a forward scan, then its row of T."""
        self.decay = Tensor.shared("decay", F32, count, spec.stage_decays)[number]
        self.tokens = Tensor.shared("tokens", I32, count, 2)[number]
        """For the epilogue: the chunk's first token, and the end of its segment."""
        self.first_low = SharedTile.shared("first_low", 1, 1, spec.blocks)(0)
        """The low half of q in a row's first chunk, if stages have no room for it. They all share this one."""
        self._values = Tensor.shared("values", spec.route.inputs[2], count, 4, CHUNK // 4, spec.value_pitch)[number]

    def values(self, quartet: Index, member: Index) -> Tensor:
        """v of the token `4 * quartet + member`. What the lanes read together lies in adjacent rows."""
        return self._values[member, quartet]

    def place(self, name: str, token: Index, channel: Index, dtype: DType) -> Tensor:
        """Where a token's input lies while it has this type, from a channel to the end of its 16 bytes."""
        if name == "v":
            is_narrow = dtype.size < self._values.dtype.size  # Each run then lies at the start of what it will become.
            return self.values(token // 4, token % 4).starting_at(
                channel - channel % RUN // 2 if is_narrow else channel
            )
        spec, within = self._spec, channel % RUN
        tile, subtile = (self.keys, spec.subtiles_of(name)[0]) if name in spec.subtiles else (self.first_low, 0)
        token = as_value(token, I32)
        if dtype is F32:
            spare = select(as_value(within, I32) < RUN // 2, subtile, len(spec.subtiles) - _SPARE[name])
            return tile.run(spare, token, channel // BLOCK, channel % BLOCK // RUN).starting_at(within % 4 * 2)
        return tile.run(subtile, token, channel // BLOCK, channel % BLOCK // RUN).starting_at(within)

    def load(self, name: str, token: Index, channel: Value, width: int, dtype: DType, mask: Mask = True) -> Value:
        piece = min(width, 16 // dtype.size)
        places = (self.place(name, token, channel + done, dtype) for done in range(0, width, piece))
        return concat(x.load(piece * dtype.size // x.dtype.size, mask=mask).bitcast(dtype) for x in places)

    def store(self, name: str, token: Index, channel: Value, value: Value, mask: Mask = True) -> None:
        """Up to 16 bytes."""
        place = self.place(name, token, channel, value.dtype)
        place.store(value.bitcast(place.dtype), mask=mask)

    def store_output(self, quartet: Index, member: Index, channel: Value, output: Value) -> None:
        place = self.values(quartet, member).starting_at(channel)
        if self._spec.norms:
            output = output.to(BF16).bitcast(place.dtype) if place.dtype.size == 2 else output.to(BF16).to(F32)
        place.store(output)

    def load_output(self, token: Value, channel: Value, mask: Mask) -> Value:
        """A run. It is bf16 in a tile of any type, as it is on its way to a norm that is a pass of its own."""
        run = self.values(token // 4, token % 4).starting_at(channel).load(RUN, mask=mask)
        return (run.bitcast(BF16) if run.dtype is F16 else run).to(F32)
