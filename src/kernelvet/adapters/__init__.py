"""kernelvet under other tools' calling conventions. These modules are public; their names in `__all__` are."""
