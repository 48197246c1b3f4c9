"""The cost model, and the search that proposes, checks and ranks configs."""
