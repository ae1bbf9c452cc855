"""Holds GPU kernels to a contract and shows the input that breaks them."""
