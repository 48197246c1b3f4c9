"""What every main loop shares: tile order, groups, split-K, the epilogue and reductions."""
