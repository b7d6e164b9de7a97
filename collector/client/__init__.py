"""The worker's `Client` with its transport, and the query client."""
