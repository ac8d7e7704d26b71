"""Tests within other libraries. This folder keeps theirs from hiding the libraries' own names."""
