//! The Python binding of Tensorway.
