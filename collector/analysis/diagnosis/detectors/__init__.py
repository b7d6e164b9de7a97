"""A file for each kind of finding about slow steps and memory."""
