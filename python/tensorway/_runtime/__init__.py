"""The state of one process: its node, its settings, the threads for async calls, and its exit."""
