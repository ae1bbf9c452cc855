"""The two ways in which an emulated launch fails."""


class Hazard(Exception):
    """The kernel is at fault: a race, a deadlock, an access out of bounds or a broken rule of the instruction set."""


class Unsupported(Exception):
    """The emulator is at fault: it does not know an instruction, a modifier or a kind of launch."""
