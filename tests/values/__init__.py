"""Tests of what can be sent."""
