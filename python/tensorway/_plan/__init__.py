"""Plans a get: what a value holds, which part of it is wanted, and where each tensor is written."""
