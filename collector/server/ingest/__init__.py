"""The way in: admitting workers' data, and folding the journal."""
