"""Groups of processes. The collectives themselves are in the Rust core."""
