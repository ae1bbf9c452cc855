"""Gluon kernels. `cores` is the only file that tells Blackwell from Hopper.

The chunk stages' loops forbid hoisting: the addresses that LLVM would work out once do not fit in the registers.
"""
