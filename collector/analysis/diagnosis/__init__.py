"""What is wrong with a run: which worker, since which step, and why."""
