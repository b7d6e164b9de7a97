"""What feeds a `Client` from a framework. Each adapter needs its framework, so none is imported here."""
