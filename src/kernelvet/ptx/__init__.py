"""Static checks of PTX against the rules of Blackwell's tcgen05 instructions. `docs/tcgen05-rules.md` lists them."""

from kernelvet.ptx.linting import Violation, lint

__all__ = ["Violation", "lint"]
