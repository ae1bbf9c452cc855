"""Triton kernels written to meet every gate, and one of gatedscan's."""
