"""The main loops for AMD GPUs."""
