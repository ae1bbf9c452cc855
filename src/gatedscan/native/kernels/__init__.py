"""Gluon kernels for the backward pass. `cores` is the only file that tells Blackwell from Hopper."""
