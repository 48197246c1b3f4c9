"""Stores, finds and runs compiled kernels. Nothing here needs the compiler."""
