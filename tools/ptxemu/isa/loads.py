"""Ordinary loads and stores of parameters, shared memory and global memory."""

import numpy as np

from ptxemu.errors import Hazard, Unsupported
from ptxemu.isa.decoding import DTYPES, INTEGERS, Decoding, Run, Step, decodes, elements
from ptxemu.machine.block import Block
from ptxemu.machine.registers import WARP, Mask

_SHARED = ("shared", "shared::cta")
_CACHE_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile", "L2::cache_hint", "L2::128B", "L2::256B"),
    *("L1::evict_first", "L1::evict_last", "L1::evict_normal", "L1::no_allocate"),
)


def _shape(d: Decoding, listed: str) -> tuple[str, list[str]]:
    while d.option(*_CACHE_HINTS):
        pass
    count = int((d.option("v2", "v4", "v8") or "v1")[1])
    names = elements(listed)
    if len(names) != count:
        raise Unsupported(f"{len(names)} registers for a vector of {count}")
    return d.choice(*INTEGERS, "f32", "f64"), names


@decodes("createpolicy.fractional")
def cache_policy(d: Decoding) -> Run:
    d.choice("L2::evict_first", "L2::evict_last", "L2::evict_normal")
    d.require("b64")
    return d.compute("b64", np.zeros_like, "f32")


@decodes("ld")
def load(d: Decoding) -> Step:
    space = d.choice("global", "param", "param::entry", *_SHARED)
    listed, address = d.take_operands(2, 3)[:2]
    kind, names = _shape(d, listed)
    targets, addresses = [d.target(name, kind) for name in names], d.address(address)
    size = DTYPES[kind].itemsize * len(names)

    def from_parameters(block: Block, starts: np.ndarray, mask: Mask) -> np.ndarray:
        return np.frombuffer(block.parameters.load(int(starts[0]), size), np.uint8)[None]

    def from_shared(block: Block, starts: np.ndarray, mask: Mask) -> np.ndarray:
        access = block.access(mask.nonzero()[0] // WARP)
        block.note_read(block.shared.shadow.read(block.shared.cells(starts, size), access))
        return block.shared.get(starts, size)

    def from_global(block: Block, starts: np.ndarray, mask: Mask) -> np.ndarray:
        buffer = block.memory.locate(starts, size)
        block.memory.note_read(buffer, starts, size, block.access(mask.nonzero()[0] // WARP))
        return buffer.get(starts, size)

    fetch = from_shared if space in _SHARED else from_global if space == "global" else from_parameters

    def run(block: Block, mask: Mask) -> None:
        values = fetch(block, addresses()[mask], mask).view(DTYPES[kind])
        for target, column in zip(targets, values.T):
            target[mask] = column

    return Step(run, shared_grain=size) if space in _SHARED else Step(run)


@decodes("st")
def store(d: Decoding) -> Step:
    space = d.choice("global", *_SHARED)
    address, listed = d.take_operands(2, 3)[:2]
    kind, names = _shape(d, listed)
    sources, addresses = [d.source(name, kind) for name in names], d.address(address)
    size = DTYPES[kind].itemsize * len(names)

    def run(block: Block, mask: Mask) -> None:
        threads = mask.nonzero()[0]
        starts, access = addresses()[threads], block.access(threads // WARP)
        data = np.array(sources).T.take(threads, axis=0).view(np.uint8)
        if space in _SHARED:
            block.shared.store(starts, data, access)
            return
        buffer = block.memory.locate(starts, size)
        block.memory.note_write(buffer, starts, data, access)
        buffer.put(starts, data)
        lost = (buffer.get(starts, size) != data).any(axis=1)
        if lost.any():
            raise Hazard(
                f"two threads store different values to {buffer.place(buffer.cells(starts[lost], size)[0, 0])}"
            )

    return Step(run, shared_grain=size) if space in _SHARED else Step(run)
