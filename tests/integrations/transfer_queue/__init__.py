"""Tests of `tensorway.transfer_queue`."""
