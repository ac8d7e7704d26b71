"""What refs and gets are built on: reference counting, tokens, failover and waits for releases."""
