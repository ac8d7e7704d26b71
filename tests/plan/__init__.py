"""Tests of gets of parts, of shards, and into `out`."""
