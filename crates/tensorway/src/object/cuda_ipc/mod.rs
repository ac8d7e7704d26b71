//! CUDA IPC: a reader on the source's host copies straight from the source's GPU memory.

pub(crate) mod export;
pub(crate) mod import;
