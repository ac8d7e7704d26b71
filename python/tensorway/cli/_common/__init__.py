"""What the commands and the benchmark share."""
