"""NVIDIA: lowering to PTX, which the driver compiles for the chip at hand."""
