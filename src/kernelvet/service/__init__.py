"""Checks on request, by the audit's workers, which stay warm between requests."""
