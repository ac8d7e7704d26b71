"""Torch tensors on GPUs and other accelerators. Only `placement` can be imported without torch."""
