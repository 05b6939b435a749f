"""Prefill on a GPU: the chunked recurrence on matrix instructions, with the conv before it and the norm after it.

In a chunk of 16 tokens, let d(i, j) be the product of the decays of tokens j + 1 to i, and S the state before it.
In the WY form, with the l2norm and the scale left out:

    L[i, j] = beta_j k_i . (d(i, j) k_j), for j < i           R = V - (d(i, -1) k_i) S^T
    P[i, j] = beta_j q_i . (d(i, j) k_j), for j <= i          O = (d(i, -1) q_i) S^T + M R
    M = P (I + L)^-1                                          U = T R
    T = diag(beta) (I + L)^-1                                 S <- S d(15, -1) + U^T (d(15, j) k_j)

The left column needs no state, so producer waves prepare it while consumer waves take the right one. Decays are only
ever multiplied. Repeated keys make the sums over tokens cancel, so M, T, U and the last keys are each split into high
and low bf16 halves. One number does for S, R and the other keys, unless beta |k|^2 nears 2 or q is all but orthogonal
to the keys. `solve` checks for both, and `redo` says how a second kernel takes such heads with every operand split.

In `gpu`, a chunk passes through a `stage` of the `pipeline` in this order:

    producer: fetch -> prologue (conv) -> pairs (L, P) -> solve (M, T)
    consumer: R, O, U and S
    the stage's next producer: epilogue (norm)

`jobs` says which tokens a workgroup takes: a whole row, or one of its `pieces`, which the `chain` joins. A tile without
room for the prologue or the epilogue leaves them to the passes of `conv_and_norm`.
"""
