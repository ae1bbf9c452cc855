"""Building the candidate's C++ and CUDA extensions."""

from kernelvet.runner.extensions.lean import lean_first
from kernelvet.runner.extensions.precision import may_use_tf32
from kernelvet.runner.extensions.toolchain import cannot_build

__all__ = ["cannot_build", "lean_first", "may_use_tf32"]
