"""What either schedule leaves to do: the conv, the sums over value heads and over tokens, and the gaps."""

from __future__ import annotations

from collections.abc import Mapping

from deltawave.compiler.ir import BF16, F32
from deltawave.compiler.targets import Target
from deltawave.kernels.backward import conv, gaps
from deltawave.kernels.backward.operands import PARTIALS, SHARES
from deltawave.kernels.backward.weights import weight_groups, weight_sizes, weights_kernel
from deltawave.kernels.formula import Formula
from deltawave.kernels.layer.rows import search_steps
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Launch, Scalars, Scratch


class LastPasses:
    """The schedule leaves a share of the gradients of q and k for each of so many `members` of a key head."""

    def __init__(self, signature: LayerSignature, target: Target, members: int, terms: Mapping[str, Formula]) -> None:
        request, stretches, sizes = signature.request, signature.stretches(conv.STRETCH), weight_sizes(signature)
        terms = {**terms, "conv_weight": stretches, "conv_bias": stretches}
        # f16 would overflow or vanish where the sum does not.
        shares = {
            share: signature.by_token(name, BF16 if signature.type_of(name) is BF16 else F32, members)
            for name, share in SHARES.items()
            if request.conv or (name != "v" and members > 1)
        }
        self.direct = {share: f"d_{name}" for name, share in SHARES.items() if share not in shares}
        """Aliases, for the shares that are a gradient already."""
        self.workspace = shares | {PARTIALS[name]: Scratch(F32, terms[name], (1, size)) for name, size in sizes.items()}
        self.scalars: Scalars = {"search_steps": search_steps, **{f"terms_of_{name}": terms[name] for name in sizes}}
        own, self.launches = signature.for_any_length(self.workspace).wired(self.direct), []
        if shares:
            self.launches.append(Launch(conv.conv_kernel(own, target, members), stretches * conv.conv_groups(request)))
        if groups := weight_groups(signature, target):
            self.launches.append(Launch(weights_kernel(own, target), Formula.of(groups)))
        if signature.tokens == "ragged":
            self.launches.append(Launch(gaps.gaps_kernel(own, target), signature.stretches(gaps.TOKENS)))
