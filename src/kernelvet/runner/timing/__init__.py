"""The runner's part in timing. `kernelvet.timing` is the judge's."""
