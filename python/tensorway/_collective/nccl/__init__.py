"""Collectives on CUDA tensors, through torch's binding of NCCL. All of this imports torch."""
