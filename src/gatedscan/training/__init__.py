"""What `gatedscan train` does: its options, the two tasks, the optimiser's steps, and the record of a run."""
