"""What collectives on refs and in compiled graphs share: one rank's part, on whole values."""
