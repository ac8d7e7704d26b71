"""Tests of tensors on devices. They import nothing but torch, numpy and pytest."""
