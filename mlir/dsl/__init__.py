"""MLIR values, loops and pointers, written with Python's operators, `for` and `with`."""
