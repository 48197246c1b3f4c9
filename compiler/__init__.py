"""Chooses a Config, and turns it into an Artifact. Only `build` imports IREE's compiler."""
