"""The heaviest kernels again, for Blackwell's and Hopper's tensor cores.

`plan` imports on any Triton. `stages` and `sweeps` need the release whose Gluon the kernels are written in.
"""
