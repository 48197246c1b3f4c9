"""Elementary functions, conversions between types, and the epilogue's arithmetic."""
