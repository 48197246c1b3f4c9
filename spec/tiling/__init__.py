"""What a complete config implies. The cost model and the generator both read it."""
