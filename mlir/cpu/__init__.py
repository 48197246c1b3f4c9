"""The main loops for CPUs."""
