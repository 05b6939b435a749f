"""A call's kernels as files, with all that a program needs to launch them without Python."""
