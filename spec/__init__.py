"""What is computed, and where. Nothing here needs IREE."""
