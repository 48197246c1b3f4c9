from epigemm.mlir.nvidia.reduction import WarpReduction

__all__ = ["WarpReduction"]
