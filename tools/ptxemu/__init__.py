"""Runs the PTX of Gluon kernels for sm_90a and sm_100a on a CPU, and reports hazards."""
