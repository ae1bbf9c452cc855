"""From a failure to its smallest input, kept in a folder that `kernelvet replay` and a stand-alone script can run."""

from kernelvet.counterexample.folder import prepare_folder
from kernelvet.counterexample.keeping import keep

__all__ = ["keep", "prepare_folder"]
