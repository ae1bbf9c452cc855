"""Timing a candidate beside its reference. docs/timing.md has the method."""
