"""References in KernelBench's format, written in elementary operations."""
