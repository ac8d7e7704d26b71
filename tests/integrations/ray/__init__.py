"""Tests of `tensorway.ray`."""
