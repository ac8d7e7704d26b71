"""Tests of a process's settings, threads, forks and exit."""
