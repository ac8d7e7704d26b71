"""Splits a Python value into metadata and buffers, and puts it together again.

The metadata is a pickle of three things:

- a `Spec` for each buffer;
- the value's own pickle, in which each dense tensor is a call to `leaf`; or ``None`` if the value
  is one plain tensor;
- a pickle of the place of each dense tensor, with its buffer, by which ``out=`` is matched.
"""
