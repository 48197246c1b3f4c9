"""A matmul and its elementwise generic, which IREE tiles and fuses."""
