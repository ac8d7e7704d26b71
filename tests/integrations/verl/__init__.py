"""The checkpoint engine of verl, and TransferQueue by its config."""
