"""The private names of Ray. Only `pickling` can be imported without importing Ray."""
