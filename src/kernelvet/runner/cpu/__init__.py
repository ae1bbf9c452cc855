"""Runs Triton kernels without a GPU.

Triton's own front end lowers each kernel to TTIR (`hook`), which is parsed once (`ttir`), bound to numpy closures
(`binder`) and executed for many programs at a time (`launch`). `pretend` lets the host code around the kernels run
on CPU tensors.
"""

from kernelvet.runner.cpu.hook import install, preload
from kernelvet.runner.cpu.pretend import pretend_cuda
from kernelvet.runner.cpu.state import Interpreter, Stray

__all__ = ["Interpreter", "Stray", "install", "preload", "pretend_cuda"]
