"""What every suite uses: processes, payloads, timing, results and targets."""
