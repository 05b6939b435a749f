"""The other libraries' kernels, each called as its own users call it. None is a dependency."""
