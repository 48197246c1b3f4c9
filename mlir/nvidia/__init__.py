"""The main loops for NVIDIA GPUs."""
