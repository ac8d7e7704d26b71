"""Ordinary Ray objects, in programs that do not name Tensorway."""
