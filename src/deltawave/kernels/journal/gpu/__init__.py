"""The journal on a GPU. A workgroup takes one value head, and keeps its records in shared memory."""
