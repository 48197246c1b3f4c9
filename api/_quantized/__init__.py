"""Quantised operands as users make them: from parts, from floats and from checkpoints."""
