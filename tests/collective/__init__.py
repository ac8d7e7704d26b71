"""Tests of `tw.Group`."""
