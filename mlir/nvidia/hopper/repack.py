from epigemm.mlir.nvidia.repack import THREADS, Repacking

__all__ = ["THREADS", "Repacking"]
