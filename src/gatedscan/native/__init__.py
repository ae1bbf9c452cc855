"""A chunk's matrices, the reverse scan and the chunk gradients, for Blackwell's and Hopper's tensor cores.

`plan` imports on any Triton. `stages` needs the release whose Gluon the kernels are written in.
"""
