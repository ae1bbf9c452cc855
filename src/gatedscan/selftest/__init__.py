"""Tries the native backward on the GPU at hand: for `backend="auto"`, and as the command `gatedscan selftest`."""
