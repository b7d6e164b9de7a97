"""Tests for a change in a series of steps: a spell above its peers, a jump, or a trend."""
