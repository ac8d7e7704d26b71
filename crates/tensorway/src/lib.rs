//! Moves tensors directly between processes, at memory speed.
