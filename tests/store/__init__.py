"""Tests of `tw.Store`."""
