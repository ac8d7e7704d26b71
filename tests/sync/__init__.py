"""Tests of `tw.Versions` and `tw.Stream`."""
