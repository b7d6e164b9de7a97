"""Values, and pure functions of them: ops, events, steps, totals, the `Profile` and its selection."""
