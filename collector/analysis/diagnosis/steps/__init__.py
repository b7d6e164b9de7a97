"""The steps of a run as detectors read them: a table by worker, the workers' peers, and the replay."""
