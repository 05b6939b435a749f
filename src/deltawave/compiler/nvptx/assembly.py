"""Writing PTX inline, for the instructions that LLVM has no good form of."""

from __future__ import annotations

from llvmlite import ir as ll

from deltawave.compiler.ir import Access
from deltawave.compiler.lowering import INT32, VOID, LLType, LLValue, Lowering, width_of

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f"}


class InlinePtx(Lowering):
    def _effect(self, text: str, result: LLType, *args: LLValue) -> LLValue:
        return self._asm(text, result, *args, touches_memory=True)

    def _asm(self, text: str, result: LLType, *args: LLValue, touches_memory: bool = False, tied: int = 0) -> LLValue:
        """The first `tied` arguments share their registers with the results."""
        results = [] if result == VOID else getattr(result, "elements", [result])
        constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in results]
        constraints += map(str, range(tied))
        constraints += ["l" if isinstance(x.type, ll.PointerType) else _CONSTRAINTS[str(x.type)] for x in args[tied:]]
        constraints += ["~{memory}"] if touches_memory else []
        signature = ll.FunctionType(result, [arg.type for arg in args])
        call = self.builder.asm(signature, text, ",".join(constraints), args, side_effect=touches_memory)
        if not touches_memory:
            call.attributes.add("readnone")
        return call

    def _shared_address(self, access: Access, offset: LLValue) -> LLValue:
        return self.builder.ptrtoint(self.address(access, offset), INT32)

    def _elements(self, vector: LLValue) -> list[LLValue]:
        return [self.take(vector, [position]) for position in range(width_of(vector))]


def register_list(first: int, count: int) -> str:
    registers = ", ".join(f"${first + i}" for i in range(count))
    return registers if count == 1 else f"{{{registers}}}"
