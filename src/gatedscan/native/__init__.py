"""The backward pass's reverse scan and chunk gradients, written by hand for Blackwell's and Hopper's tensor cores.

`plan` imports on any Triton. `stages` needs the release whose Gluon the kernels are written in.
"""
