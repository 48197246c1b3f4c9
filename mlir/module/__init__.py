"""The IREE module around the kernels: executables, bindings and host functions."""
