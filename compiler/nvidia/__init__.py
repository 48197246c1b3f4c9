"""The configs of the NVIDIA pipelines, and what their PTX says."""
