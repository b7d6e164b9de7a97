"""Flops and bytes of ops, from the shapes of their arguments. `formulas` finds them; `placing` gives them to events.

The bytes are the least that an op can move: each operand read once and each result written once.
"""
