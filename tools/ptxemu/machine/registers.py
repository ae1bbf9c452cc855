"""The registers of all the threads of a block: one row for each register, one column for each thread."""

import numpy as np

from ptxemu.errors import Unsupported
from ptxemu.parse import Entry, Scopes

WARP = 32
Register = tuple[int, int]  # its width in bits, and its row among the registers of that width
Mask = np.ndarray  # one truth value for each thread

_UNSIGNED: dict[int, type] = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}


class Registers:
    """Decoded instructions hold views of these rows, so the same arrays serve one block after another."""

    def __init__(self, entry: Entry) -> None:
        self.threads = entry.threads
        self._named: dict[tuple[int, str], Register] = {}
        counts = dict.fromkeys(_UNSIGNED, 0)
        for key, bits in entry.register_bits.items():
            if bits not in counts:
                raise Unsupported(f"registers of {bits} bits")
            self._named[key] = bits, counts[bits]
            counts[bits] += 1
        self.banks: dict[int, np.ndarray] = {
            bits: np.empty((count, self.threads), _UNSIGNED[bits]) for bits, count in counts.items()
        }
        self.special = self._special_registers()
        self._constants: dict[tuple[int, int], np.ndarray] = {}

    def _special_registers(self) -> dict[str, np.ndarray]:
        thread = np.arange(self.threads, dtype=np.uint32)
        special = {"%tid.x": thread, "%laneid": thread % WARP, "%warpid": thread // WARP}
        fixed = {"%tid.y": 0, "%tid.z": 0, "%ntid.x": self.threads, "%ntid.y": 1, "%ntid.z": 1}
        set_by_reset = {f"%{name}.{axis}": 0 for name in ("ctaid", "nctaid") for axis in "xyz"}
        return special | {name: np.full_like(thread, value) for name, value in (fixed | set_by_reset).items()}

    def reset(self, index: tuple[int, ...], grid: tuple[int, ...]) -> None:
        """Starts a block. Every bit is set, which is a NaN in each floating-point format."""
        for bits, bank in self.banks.items():
            bank.fill(2**bits - 1)
        for axis, position, size in zip("xyz", index, grid):
            self.special[f"%ctaid.{axis}"].fill(position)
            self.special[f"%nctaid.{axis}"].fill(size)

    def find(self, name: str, scopes: Scopes) -> Register | None:
        for scope in scopes:
            if register := self._named.get((scope, name)):
                return register
        return None

    def row(self, register: Register) -> np.ndarray:
        return self.banks[register[0]][register[1]]

    def constant(self, value: int, bits: int) -> np.ndarray:
        if (value, bits) not in self._constants:
            self._constants[value, bits] = np.full(self.threads, value % 2**bits, _UNSIGNED[bits])
        return self._constants[value, bits]
