//! Safe owners of the memory, descriptors and devices that Tensorway uses.
