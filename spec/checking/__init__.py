"""The float64 reference, and the tolerance by which a result is judged."""
