"""Thin wrappers around an installed Liger-Kernel."""
