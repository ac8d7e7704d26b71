"""Stand-ins for hardware that the tests may not have."""
