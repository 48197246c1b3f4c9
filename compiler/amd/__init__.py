"""The configs of the AMD pipelines, and what their assembly says."""
