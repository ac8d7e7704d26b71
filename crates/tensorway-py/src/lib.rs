//! The Python binding of Tensorway: buffers in and out, the GIL, and errors.
//!
//! `python/tensorway/_native.pyi` describes what is here.

mod buffer;
mod call;
mod group;
mod mailbox;
mod node;
mod operands;
mod ticket;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::buffer::Block;
    #[pymodule_export]
    use crate::call::Cancel;
    #[pymodule_export]
    use crate::group::{Group, Work};
    #[pymodule_export]
    use crate::node::{Node, Watch};
    #[pymodule_export]
    use crate::ticket::Ticket;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
