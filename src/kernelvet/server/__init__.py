"""`kernelvet serve`: KernelGYM's client routes over a service. It needs the `serve` extra."""
