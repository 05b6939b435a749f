"""One way to launch a kernel, over CUDA, the CPU and the simulator."""
