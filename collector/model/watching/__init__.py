"""What a worker reports all the time: vitals, stack samples, pulses, and who it is."""
