"""Tables, JSON and CSV, and how figures read in them, for commands and pages alike."""
