"""The tensor cores' instructions."""

from __future__ import annotations

from llvmlite import ir as ll

from deltawave.compiler.ir import Access, Op
from deltawave.compiler.lowering import FLOAT, INT32, LLType, LLValue, llvm_type, vector_of, width_of
from deltawave.compiler.nvptx.assembly import InlinePtx, register_list

_SWIZZLE_64B = 2


class MatrixInstructions(InlinePtx):
    def lower_mma(self, op: Op, a: LLValue, b: LLValue, c: LLValue) -> LLValue:
        words = self._pairs(a) + self._pairs(b)
        kind = op.args[0].dtype.value
        registers = ", ".join(register_list(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {registers};"
        return self._together(text, FLOAT, 4, *words, *self._elements(c), touches_memory=False)

    def lower_ldmatrix(self, op: Op, offset: LLValue, mask: LLValue) -> LLValue:
        order = "" if op.code == "ldmatrix" else ".trans"
        text = f"ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {register_list(0, 4)}, [$4];"
        address = self._shared_address(op.attr, offset)
        return self.builder.bitcast(self._together(text, INT32, 4, address), llvm_type(op.dtype, op.width))

    lower_ldmatrix_trans = lower_ldmatrix

    def lower_wgmma(self, op: Op, offset: LLValue, *operands: LLValue) -> LLValue:
        """One piece of assembly, so that nothing can come between the fence and the instructions that it covers."""
        builder, batch, steps = self.builder, op.attr, len(op.attr.displacements)
        totals = [element for vector in operands[steps:] for element in self._elements(vector)]
        # A descriptor counts in 16 bytes: the address and the leading offset, and above them the stride and swizzle.
        address = self._shared_address(Access(batch.buffer, 0, 1), offset)
        low = builder.and_(builder.lshr(address, INT32(4)), INT32(0x3FFF))
        leading, high = batch.block_stride // 8 if batch.transposed else 1, 512 // 16 | _SWIZZLE_64B << 30
        first = op.width + len(totals)
        lines = [
            f"{{ .reg .b32 low; .reg .b64 base, descriptor; add.s32 low, ${first}, {leading << 16};",
            f"mov.b64 base, {{low, {high}}}; wgmma.fence.sync.aligned;",
        ]
        for step, displacement in enumerate(batch.displacements):
            lines += [
                f"add.s64 descriptor, base, {displacement // 8};",
                f"wgmma.mma_async.sync.aligned.m64n{2 * op.width}k16.f32.bf16.bf16 {register_list(0, op.width)},",
                f"{register_list(first + 1 + 4 * step, 4)}, descriptor, {int(bool(totals or step))}, 1, 1,",
                f"{int(batch.transposed)};",
            ]
        text = " ".join([*lines, "wgmma.commit_group.sync.aligned; }"])
        words = [word for a in operands[:steps] for word in self._pairs(a)]
        return self._together(text, FLOAT, op.width, *totals, low, *words, tied=len(totals))

    def lower_await_wgmma(self, op: Op, totals: LLValue) -> LLValue:
        text = "wgmma.wait_group.sync.aligned 0;"
        return self._together(text, FLOAT, op.width, *self._elements(totals), tied=op.width)

    def _together(
        self, text: str, element: LLType, count: int, *args: LLValue, touches_memory: bool = True, tied: int = 0
    ) -> LLValue:
        """An instruction that a whole wave executes at once, with a vector for its result."""
        result = self._asm(
            text, ll.LiteralStructType([element] * count), *args, touches_memory=touches_memory, tied=tied
        )
        result.attributes.add("convergent")
        return self.concat([self.builder.extract_value(result, i) for i in range(count)])

    def _pairs(self, halves: LLValue) -> list[LLValue]:
        return self._elements(self.builder.bitcast(halves, vector_of(INT32, width_of(halves) // 2)))
