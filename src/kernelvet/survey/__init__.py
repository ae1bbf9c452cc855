"""Judging tasks, with no candidate: whether a test on them can tell a right kernel from a wrong one."""
