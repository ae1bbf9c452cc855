"""The state of a running thread block: registers, memories, barriers, and who has seen what."""
