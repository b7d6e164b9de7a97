"""What the daemon does unasked: snapshots, expiry, sampling and the watch."""
