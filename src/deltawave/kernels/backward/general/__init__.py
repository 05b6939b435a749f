"""The backward pass for any target, type and head size, in f32.

A workgroup takes one head of a row. It sweeps forwards, leaving a checkpoint of the state before each segment. Then,
last segment first, it recomputes what `checkpoints` has not kept of the segment's chunks, and takes the gradient back
through them.
"""
