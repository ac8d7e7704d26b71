"""Splits a Python value into metadata and buffers, and puts it together again.

The metadata is a pickle of three things or more:

- a `Spec` for each buffer;
- the value's own pickle, in which each dense tensor is a call to `leaf`;
- a pickle of the place of each dense tensor, with its buffer, by which ``out=`` is matched;
- the offset and global shape of each buffer that is less than its whole tensor;
- the `Expansion` of each buffer that is the base of a larger tensor;
- which replica each buffer is that a DTensor replicates.

The last three are left out if all are empty.

One plain tensor has neither pickle. Nor has a list of plain torch tensors: the buffer of each
stands in for the first.
"""
