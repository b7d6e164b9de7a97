"""What a daemon asks of a run: which steps to trace, and how long to wait before it calls a hang."""
