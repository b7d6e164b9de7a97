"""The questions that can be asked of a run, a file for each, and the one runner that answers them."""
