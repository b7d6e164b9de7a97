"""Chrome's trace JSON: reading it in pieces, and writing timelines."""
