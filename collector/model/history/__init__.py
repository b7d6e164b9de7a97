"""The tiers that follow a run over its steps: step rows with their vitals, op totals and stack samples."""
