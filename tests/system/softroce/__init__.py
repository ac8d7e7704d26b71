"""Checks that run inside tools/softroce-vm."""
