"""From a user's arrays to a problem: views, DLPack, and broadcasting."""
