"""The backward pass, without atomics. The forward pass saves only its inputs.

In a chunk, let d(i, j) be the product of the decays of tokens j + 1 to i, and S the state before it, as [DK, DV].
With the l2norm and the scale left out:

    A[i, j] = k_i . (d(i, j) k_j), for j < i        R = V - (d(i, -1) k_i) S - A U, where U = beta R
    P[i, j] = q_i . (d(i, j) k_j), for j <= i       O = (d(i, -1) q_i) S + P U
                                                    S <- d(15, -1) S + (d(15, j) k_j)^T U

The gradients are these lines in reverse. Each term of a log decay's gradient has that decay as a factor, so nothing
cancels however steep it is.

`matrix` is the schedule for a GPU's matrix instructions. `general` takes what that cannot, in f32.
"""
