"""The entry point, conversions, synchronisation and memory accesses."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from deltawave.compiler.ir import BF8, BF16, BOOL, F32, FP8, Access, DType, Op
from deltawave.compiler.lowering import (
    FLOAT,
    INT8,
    INT16,
    INT32,
    VOID,
    LLType,
    LLValue,
    is_always,
    llvm_type,
    vector_of,
    width_of,
)
from deltawave.compiler.nvptx.assembly import register_list
from deltawave.compiler.nvptx.matrix import MatrixInstructions

_GLOBAL, _SHARED = 1, 3
_CACHE_OPERATORS = {"default": "", "streaming": ".cs", "uncached": ".cg"}
_FP8_PAIRS = {FP8: "e4m3x2", BF8: "e5m2x2"}


class NvptxLowering(MatrixInstructions):
    def define_entry(self) -> None:
        kernel = self.kernel
        parameters = [ll.PointerType(addrspace=_GLOBAL)] * len(kernel.buffers)
        parameters += [llvm_type(dtype) for _, dtype in kernel.scalars]
        function = ll.Function(self.module, ll.FunctionType(VOID, parameters), kernel.name)
        function.calling_convention = "ptx_kernel"
        arguments = iter(function.args)
        self.bases = {buffer: next(arguments) for buffer in kernel.buffers}
        self.scalars = {name: next(arguments) for name, _ in kernel.scalars}
        for bound, value in (("maxntidx", kernel.threads), ("maxnreg", kernel.max_registers)):
            if value:
                self.module.add_named_metadata("nvvm.annotations", [function, bound, INT32(value)])
        self.builder = ll.IRBuilder(function.append_basic_block("entry"))
        self._place_shared()
        self.lower_body(kernel.body)
        self.builder.ret_void()

    def _place_shared(self) -> None:
        def variable(name: str, array: LLType, alignment: int) -> LLValue:
            declared = ll.GlobalVariable(self.module, array, name, addrspace=_SHARED)
            declared.align, declared.type = alignment, ll.PointerType(addrspace=_SHARED)
            if array.count:
                declared.linkage, declared.initializer = "internal", array(ll.Undefined)
            return declared

        if not self.kernel.dynamic_shared_bytes:
            for buffer in self.kernel.shared:
                array = ll.ArrayType(llvm_type(buffer.dtype), buffer.length)
                self.bases[buffer] = variable(f"shared_{buffer.name}", array, buffer.alignment)
            return
        byte = ll.IntType(8)
        free = variable("dynamic_shared", ll.ArrayType(byte, 0), self.kernel.shared[0].alignment)
        for buffer in self.kernel.shared:
            self.bases[buffer], free = free, self.builder.gep(free, [INT32(buffer.size)], source_etype=byte)

    def alignment(self, access: Access) -> int:
        return access.size

    def widen(self, halves: LLValue, dtype: DType) -> LLValue:
        builder = self.builder
        if dtype is not BF16:
            return self.each(lambda half: self._asm("cvt.f32.f16 $0, $1;", FLOAT, half), halves)
        if width_of(halves) % 2:
            return self.each(lambda half: self._asm("mov.b32 $0, {0, $1};", FLOAT, half), halves)
        # A bf16 is the top half of an f32, so each half of a word takes one instruction.
        words = self._elements(builder.bitcast(halves, vector_of(INT32, width_of(halves) // 2)))
        bits = [x for word in words for x in (builder.shl(word, INT32(16)), builder.and_(word, INT32(-65536)))]
        return self.concat([builder.bitcast(x, FLOAT) for x in bits])

    def narrow(self, floats: LLValue, dtype: DType, quiet_nans: bool) -> LLValue:
        if width_of(floats) % 2:
            return self.each(lambda x: self._asm(f"cvt.rn.{dtype.value}.f32 $0, $1;", INT16, x), floats)
        xs = self._elements(floats)
        pack = f"cvt.rn.{dtype.value}x2.f32 $0, $2, $1;"
        words = [self._asm(pack, INT32, low, high) for low, high in zip(xs[::2], xs[1::2], strict=True)]
        return self.builder.bitcast(self.concat(words), vector_of(INT16, len(xs)))

    def lower_narrow_fp8(self, op: Op, floats: LLValue) -> LLValue:
        convert, xs = f"cvt.rn.satfinite.{_FP8_PAIRS[op.attr]}.f32", self._elements(floats)
        text = f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
        return self.concat([self._asm(text, INT32, *xs[start : start + 4]) for start in range(0, len(xs), 4)])

    def lower_widen_fp8(self, op: Op, words: LLValue) -> LLValue:
        """By way of f16, which holds every fp8 number."""
        pairs = self.builder.bitcast(words, vector_of(INT16, op.width // 2))
        halves = self.each(lambda pair: self._asm(f"cvt.rn.f16x2.{_FP8_PAIRS[op.attr]} $0, $1;", INT32, pair), pairs)
        return self.widen(self.builder.bitcast(halves, vector_of(INT16, op.width)), DType.F16)

    def lower_thread_id(self, op: Op) -> LLValue:
        return self.call("llvm.nvvm.read.ptx.sreg.tid.x", INT32)

    def lower_wave_id(self, op: Op, wave: LLValue) -> LLValue:
        return self.call("llvm.nvvm.shfl.sync.idx.i32", INT32, INT32(-1), wave, INT32(0), INT32(31))

    def lower_group_id(self, op: Op) -> LLValue:
        return self.call("llvm.nvvm.read.ptx.sreg.ctaid.x", INT32)

    def lower_fma(self, op: Op, *args: LLValue) -> LLValue:
        return self.float_intrinsic("fma", *args)

    def _lower_approximation(self, op: Op, x: LLValue) -> LLValue:
        instruction = {"exp2": "ex2", "rcp": "rcp", "rsqrt": "rsqrt"}[op.code]
        return self.each(lambda element: self._asm(f"{instruction}.approx.ftz.f32 $0, $1;", FLOAT, element), x)

    lower_exp2 = lower_rcp = lower_rsqrt = _lower_approximation

    def _lower_sign(self, op: Op, x: LLValue) -> LLValue:
        if op.dtype is not F32:
            return self._lower_arithmetic(op, x)
        # LLVM would change the sign as an integer's bit, which ptxas cannot fold into the next instruction.
        return self.each(lambda element: self._asm(f"{op.code}.f32 $0, $1;", FLOAT, element), x)

    lower_neg = lower_abs = _lower_sign

    def lower_exchange(self, op: Op, x: LLValue) -> LLValue:
        name, every_lane, last_lane = f"llvm.nvvm.{op.attr.instruction}.f32", INT32(-1), INT32(31)
        floats, control = self.builder.bitcast(x, vector_of(FLOAT, op.width)), INT32(op.attr.control)
        moved = self.each(lambda one: self.call(name, FLOAT, every_lane, one, control, last_lane), floats)
        return self.builder.bitcast(moved, x.type)

    def lower_barrier(self, op: Op) -> None:
        self.call("llvm.nvvm.barrier0", VOID)

    def lower_handover(self, op: Op) -> None:
        # `bar.sync` would promise that all threads are at this very instruction.
        self._effect("barrier.sync 0;", VOID).attributes.add("convergent")

    def lower_proxy_fence(self, op: Op) -> None:
        self._effect("fence.proxy.async.shared::cta;", VOID)

    def lower_mbarrier_init(self, op: Op, offset: LLValue, mask: LLValue, lanes: LLValue) -> None:
        self._effect("@$2 mbarrier.init.shared.b64 [$0], $1;", VOID, self._shared_address(op.attr, offset), lanes, mask)

    def lower_mbarrier_arrive(self, op: Op, offset: LLValue, mask: LLValue) -> None:
        self._effect("@$1 mbarrier.arrive.shared.b64 _, [$0];", VOID, self._shared_address(op.attr, offset), mask)

    def lower_mbarrier_wait(self, op: Op, offset: LLValue, mask: LLValue, parity: LLValue) -> None:
        # `try_wait` sleeps, where `test_wait` can only spin.
        wait = f"mbarrier.{'test' if self.kernel.target.llvm_cpu == 'sm_80' else 'try'}_wait.parity.shared.b64"
        text = f"{{ .reg .pred done; again: {wait} done, [$0], $1; @!done bra again; }}"
        self._effect(text, VOID, self._shared_address(op.attr, offset), parity).attributes.add("convergent")

    def lower_wave_barrier(self, op: Op) -> None:
        self._effect("bar.warp.sync -1;", VOID).attributes.add("convergent")

    def lower_cluster_barrier(self, op: Op) -> None:
        # The workgroup's barrier settles its loads. A releasing arrival would add a fence across the whole chip.
        self.lower_barrier(op)
        self._effect("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", VOID)

    def lower_schedule_fence(self, op: Op) -> None:
        # PTX has no such fence, but ptxas moves nothing across this marker for profilers. Barriers do not stop it.
        self._effect("pmevent 0;", VOID)

    def lower_pdl_launch_dependents(self, op: Op) -> None:
        self._effect("griddepcontrol.launch_dependents;", VOID)
        self.lower_schedule_fence(op)

    def lower_pdl_wait(self, op: Op) -> None:
        self._effect("griddepcontrol.wait;", VOID)

    def lower_pin(self, op: Op, x: LLValue) -> LLValue:
        return self._effect(f"mov.b{x.type.width} $0, $1;", x.type, x)

    # Global accesses are written out: LLVM has no predicated or hinted form of them, and would branch instead.

    def lower_load(self, op: Op, offset: LLValue, mask: LLValue) -> LLValue:
        if op.attr.buffer.space == "shared":
            return super().lower_load(op, offset, mask)
        word, count, suffix = _words(op.attr)
        text = f"ld.global{suffix} {register_list(0, count)}, [${count}];"
        operands = [self.address(op.attr, offset)]
        if not is_always(op.args[1]):
            zeros = "".join(f"mov.b{word.width} ${i}, 0; " for i in range(count))
            text, operands = f"{zeros}@${count + 1} {text}", [*operands, mask]
        words = self._effect(text, word if count == 1 else ll.LiteralStructType([word] * count), *operands)
        if count > 1:
            words = self.concat([self.builder.extract_value(words, i) for i in range(count)])
        if op.attr.size == 1:
            return (
                self.builder.icmp_unsigned("!=", words, INT16(0))
                if op.dtype is BOOL
                else self.builder.trunc(words, INT8)
            )
        return self.builder.bitcast(words, llvm_type(op.dtype, op.width))

    def lower_store(self, op: Op, offset: LLValue, mask: LLValue, value: LLValue) -> None:
        if op.attr.buffer.space == "shared":
            super().lower_store(op, offset, mask, value)
            return
        word, count, suffix = _words(op.attr)
        to_registers = self.builder.zext if op.attr.size == 1 else self.builder.bitcast
        words = self._elements(to_registers(value, vector_of(word, count)))
        self._guarded(op, f"st.global{suffix} [$0], {register_list(1, count)};", offset, mask, words)

    def lower_copy(self, op: Op, source: LLValue, destination: LLValue, mask: LLValue) -> None:
        shared, size = self._shared_address(op.attr[1], destination), op.attr[0].size
        read_bytes = self.builder.select(mask, INT32(size), INT32(0))  # The rest is filled with zeros.
        limit, limits = ("", []) if is_always(op.args[2]) else (", $2", [read_bytes])
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}{limit};"
        self._effect(text, VOID, shared, self.address(op.attr[0], source), *limits)

    def lower_arrive(self, op: Op, offset: LLValue, mask: LLValue, last: LLValue) -> LLValue:
        text = "mov.b32 $0, 0; @$3 atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;"
        return self._effect(text, INT32, self.address(op.attr, offset), last, mask)

    def lower_await_copies(self, op: Op) -> None:
        self._effect("cp.async.wait_all;", VOID)

    def lower_prefetch(self, op: Op, offset: LLValue, mask: LLValue) -> None:
        if op.attr.width > 1:
            self._guarded(op, f"cp.async.bulk.prefetch.L2.global [$0], {op.attr.size};", offset, mask, [])
        elif op.attr.hint == "uncached":
            self._guarded(op, "prefetch.global.L2 [$0];", offset, mask, [])
        else:
            # `prefetch.global` sends a request for every lane. Loads coalesce, and a volatile one bypasses the L1.
            self._effect(
                "{ .reg .b16 unused; @$1 ld.volatile.global.b16 unused, [$0]; }",
                VOID,
                self.address(op.attr, offset),
                mask,
            )

    def _guarded(self, op: Op, text: str, offset: LLValue, mask: LLValue, words: Sequence[LLValue]) -> None:
        operands = [self.address(op.attr, offset), *words]
        if not is_always(op.args[1]):
            text, operands = f"@${len(operands)} {text}", [*operands, mask]
        self._effect(text, VOID, *operands)


def _words(access: Access) -> tuple[LLType, int, str]:
    """The register type, the number of registers and the instruction's suffix for a global access."""
    word, count = (INT16, 1) if access.size <= 2 else (INT32, access.size // 4)
    bits = 8 * access.size // count  # PTX has no registers of one byte.
    return word, count, f"{_CACHE_OPERATORS[access.hint]}{f'.v{count}' if count > 1 else ''}.b{bits}"
