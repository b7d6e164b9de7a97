"""The live state, and what each record of the journal does to it. No I/O and no clock."""
