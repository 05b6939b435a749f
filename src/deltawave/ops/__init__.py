"""The operations on tensors: check them, pick a kernel, launch it."""
