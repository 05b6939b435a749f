"""Decode with a journal: the state is read at every step, and written once in `depth` tokens.

A token leaves a record of its key k, its update u and its decay d. With S0 in the pool and n records pending,

    S = S0 * (d_0 ... d_n-1) + sum_j u_j (k_j * d_j+1 ... d_n-1)^T

A step needs only S k and S q, which take one pass over S0 and an inner product with each record's key. Decays are
only ever multiplied, so one that reaches zero does no harm. A call whose tokens would not fit first folds the records
into the pool; its own are then all that is pending, and moving a cursor takes them back.
"""
