"""Tests of refs, their lifetimes and their faults."""
