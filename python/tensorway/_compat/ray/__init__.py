"""The private names of Ray. Only `actor` and `pickling` can be imported without importing Ray."""
