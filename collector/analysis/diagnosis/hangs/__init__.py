"""Why steps have stopped: workers that hang or have died, and who waits for them."""
