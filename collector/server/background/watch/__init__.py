"""The daemon's own watch over its runs: it diagnoses them, logs their findings, and asks for captures."""
