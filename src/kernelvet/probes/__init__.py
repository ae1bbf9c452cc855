"""Inputs: the values and shapes that gates try, and the probe that names one combination of them."""
