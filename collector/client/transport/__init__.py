"""The way from a worker's calls to the daemon: packing, buffering and sending."""
