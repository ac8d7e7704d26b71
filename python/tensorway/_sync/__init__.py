"""Versions and streams of weights, built from `put`, `done` and `wait`."""
