"""The backward pass on matrix instructions. Only two scans are serial.

1. The forward scan is prefill's chunked kernel. It leaves R for each token, and S before each stretch of 64.
2. The reverse scan has the same producers. It leaves dU for each token, and dS after each stretch.
3. With those, the rule is linear attention, in which q reads with dO, and beta k reads with -dU and writes R. So the
   `stretch` kernel takes all stretches side by side, and a wave needs no channels of q and k but its own 16.

The scans can share a launch. With a norm, though, dO follows from O, so the kernel of `norm` comes between them.

Repeated keys make sums over tokens cancel, so R, dU and the operands of such sums have a high and a low bf16 half.
"""
