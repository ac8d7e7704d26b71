"""Tests of the whole: networks, security, compatibility, the examples and the soak."""
