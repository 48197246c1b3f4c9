"""The configs of the CPU pipelines, and what their assembly says."""
