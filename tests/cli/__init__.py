"""Tests of the `tensorway` command."""
