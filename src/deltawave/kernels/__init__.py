"""What is computed, in the kernel language. `gpu` and `cpu` are two schedules over the formulas beside them."""
