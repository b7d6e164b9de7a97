"""Why some steps are slow: the cause from vitals, the line from stack samples, and the op from profiled steps."""
