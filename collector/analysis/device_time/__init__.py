"""What single events tell about devices: why they idle, what a step waits for, collectives and memory."""
