"""What a traced step holds: ops, their events, and the totals of those."""
