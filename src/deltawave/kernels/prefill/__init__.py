"""Prefill on a GPU: the chunked recurrence on matrix instructions, between a pass for the conv and one for the norm.

In a chunk of 16 tokens, let d(i, j) be the product of the decays of tokens j + 1 to i, and S the state before it.
With the scalars of `recurrence.Step` left out:

    L[i, j] = beta_j k_i . (d(i, j) k_j), for j < i           R = V - (d(i, -1) k_i) S^T
    P[i, j] = beta_j q_i . (d(i, j) k_j), for j <= i          O = (d(i, -1) q_i) S^T + M R
    M = P (I + L)^-1                                          S <- S d(15, -1) + R^T Z
    Z = (I + L)^-T (beta_j d(15, j) k_j)

The left column needs no state, so some waves `prepare` it while the others `scan` the right one. Decays are only ever
multiplied. M and Z are a token's true effect on the outputs and on the state, and so are no larger than q and k while
beta |k|^2 <= 1: the cancellation that repeated keys cause is over before anything is rounded.
"""
