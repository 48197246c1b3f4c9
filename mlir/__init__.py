"""Generates the MLIR module for a tiling. Importing anything below this imports IREE's compiler."""
