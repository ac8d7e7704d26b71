//! Tensorway's wire formats, layouts and plans, with no I/O.
