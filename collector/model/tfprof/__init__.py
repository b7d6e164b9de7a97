"""tfprof's options, and its rules for naming and typing ops."""
