"""Tests of `tensorway.torch`."""
