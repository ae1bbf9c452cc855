"""Blackwell's tensor-memory instructions and its MMA, for one block (cta_group::1)."""

import functools
from dataclasses import dataclass

import numpy as np

from ptxemu.errors import Hazard, Unsupported
from ptxemu.isa import descriptors
from ptxemu.isa.decoding import Decoding, Run, Step, decodes, elements, uniform, warps_in, whole_warps_in
from ptxemu.isa.formats import matrix_elements
from ptxemu.machine.block import Block, Work
from ptxemu.machine.order import Order, Stream
from ptxemu.machine.registers import WARP, Mask
from ptxemu.machine.shared_memory import CHUNK
from ptxemu.machine.tensor_memory import BAND, COLUMNS, LANES

_REGISTERS_PER_REPEAT = {"32x32b": 1, "16x32bx2": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4}
_OPERAND_COLUMNS = 8  # 32 bytes of K


def _threads_of(warp: int) -> slice:
    return slice(warp * WARP, (warp + 1) * WARP)


@decodes("tcgen05.alloc")
def allocate(d: Decoding) -> Step:
    d.require("cta_group::1", "sync", "aligned", "b32")
    d.option("shared::cta")
    address, columns = d.take_operands(2)
    addresses, counts = d.address(address), d.source(columns, "u32")

    def run(block: Block, mask: Mask) -> None:
        for warp in whole_warps_in(mask).tolist():
            start = block.tensor.allocate(uniform(counts[_threads_of(warp)], "the size"), block.instruction)
            data = np.array([[start]], np.uint32).view(np.uint8)
            block.shared.store(addresses()[[warp * WARP]], data, block.access(warp))

    return Step(run, whole_warps=True, shared_grain=4)


@decodes("tcgen05.dealloc")
def free(d: Decoding) -> Step:
    d.require("cta_group::1", "sync", "aligned", "b32")
    addresses, counts = (d.source(operand, "u32") for operand in d.take_operands(2))

    def run(block: Block, mask: Mask) -> None:
        for warp in whole_warps_in(mask).tolist():
            address = uniform(addresses[_threads_of(warp)], "the address")
            block.tensor.free(address, int(counts[warp * WARP]), block.access(warp))

    return Step(run, whole_warps=True)


@decodes("tcgen05.relinquish_alloc_permit")
def relinquish(d: Decoding) -> Step:
    d.require("cta_group::1", "sync", "aligned")

    def run(block: Block, mask: Mask) -> None:
        whole_warps_in(mask)
        block.tensor.may_allocate = False

    return Step(run, whole_warps=True)


@functools.cache
def _fragment(shape: str, count: int, split: int, packed: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each [register, thread]'s offset in words from the address, and the bands and the columns that those cover."""
    register, thread = np.mgrid[:count, :WARP]
    lane, column = {
        "32x32b": (thread, register),
        "16x32bx2": (thread % 16, register),
        "16x64b": (thread // 4 + thread % 2 * 8, thread // 2 % 2 + register * 2),
        "16x128b": (thread // 4 + register % 2 * 8, thread % 4 + register // 2 * 4),
        "16x256b": (thread // 4 + register // 2 % 2 * 8, thread % 4 * 2 + register % 2 + register // 4 * 8),
    }[shape]
    column = column * (2 if packed else 1) + thread // 16 * split
    return lane * COLUMNS + column, np.unique(lane // BAND), np.unique([column, column + packed])


@decodes("tcgen05.ld", "tcgen05.st")
def move(d: Decoding) -> Step:
    """With .pack or .unpack, a register holds the low halves of two neighbouring columns."""
    loads = d.name == "tcgen05.ld"
    d.require("sync", "aligned", "b32")
    shape = d.choice(*_REGISTERS_PER_REPEAT)
    count = int(d.choice(*(f"x{2**i}" for i in range(8)))[1:]) * _REGISTERS_PER_REPEAT[shape]
    packed = bool(d.option("pack::16b" if loads else "unpack::16b"))
    operands = list(d.take_operands(3 if shape == "16x32bx2" else 2))
    names = elements(operands.pop(0 if loads else -1))
    if len(names) != count:
        raise Unsupported(f"{len(names)} registers for a shape that moves {count}")
    rows = [(d.target if loads else d.source)(name, "b32") for name in names]
    addresses = d.address(operands[0])
    offsets, bands, columns = _fragment(shape, count, d.number(operands[1]) if operands[1:] else 0, packed)

    def locate(block: Block, warp: int) -> tuple[np.ndarray, np.ndarray]:
        lane, column = divmod(uniform(addresses()[_threads_of(warp)], "the address"), 1 << 16)
        own = warp % 4 * WARP
        if lane % BAND or not own <= lane <= own + WARP - len(bands) * BAND:
            raise Hazard(f"warp {warp} starts at lane {lane} of tensor memory, and its lanes are {own} to {own + 31}")
        return block.tensor.cells(lane // BAND + bands, column + columns), lane * COLUMNS + column + offsets

    def load(block: Block, mask: Mask) -> None:
        words, values = block.tensor.words.ravel(), np.empty((count, len(mask)), np.uint32)
        for warp in whole_warps_in(mask).tolist():
            cells, where = locate(block, warp)
            block.note_read(block.tensor.shadow.read(cells, block.access(warp, Stream.TMEM_LOAD)))
            values[:, _threads_of(warp)] = words[where] & 0xFFFF | words[where + 1] << 16 if packed else words[where]
        for row, loaded in zip(rows, values):
            np.copyto(row, loaded, "unsafe", mask)

    def store(block: Block, mask: Mask) -> None:
        words, values = block.tensor.words.ravel(), np.array(rows)
        for warp in whole_warps_in(mask).tolist():
            cells, where = locate(block, warp)
            block.tensor.write(cells, block.access(warp, Stream.TMEM_STORE))
            stored = values[:, _threads_of(warp)]
            if packed:
                words[where], words[where + 1] = stored & 0xFFFF, stored >> 16
            else:
                words[where] = stored

    return Step(load if loads else store, whole_warps=True)


@decodes("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(d: Decoding) -> Step:
    d.require("sync", "aligned")
    stream = Stream.TMEM_LOAD if d.name.endswith("ld") else Stream.TMEM_STORE

    def run(block: Block, mask: Mask) -> None:
        for warp in whole_warps_in(mask).tolist():
            block.order.commit(stream, warp)
            block.order.wait(stream, warp)

    return Step(run, whole_warps=True)


@decodes("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def fence(d: Decoding) -> Run:
    record = Order.fence_before_sync if "before" in d.name else Order.fence_after_sync
    return lambda block, mask: record(block.order, warps_in(mask))


@dataclass(frozen=True)
class _Shape:
    """The fields of an instruction descriptor."""

    rows: int
    columns: int
    kind: str
    negated: bool
    transpose_a: bool
    transpose_b: bool


@functools.cache
def _shape(descriptor: int, family: str) -> _Shape:
    def field(start: int, bits: int) -> int:
        return descriptor >> start & (1 << bits) - 1

    rows, columns = field(24, 5) * 16, field(17, 6) * 8
    kinds = {"kind::f16": {0: "f16", 1: "bf16"}, "kind::tf32": {2: "tf32"}}[family]
    if field(0, 4) or field(6, 1) or field(23, 1) or field(29, 3):
        raise Hazard(f"the instruction descriptor {descriptor:#x} sets a bit that is reserved for this instruction")
    if field(7, 3) not in kinds or field(7, 3) != field(10, 3):
        raise Hazard(f"the instruction descriptor {descriptor:#x} has operand types that do not go with .{family}")
    if rows not in (64, 128) or not 0 < columns <= 256:
        raise Hazard(f"the instruction descriptor {descriptor:#x} has the illegal shape {rows} x {columns}")
    if field(4, 2) != 1:
        raise Unsupported("an accumulator that is not float32")
    negated = field(13, 1) != field(14, 1)
    return _Shape(rows, columns, kinds[field(7, 3)], negated, bool(field(15, 1)), bool(field(16, 1)))


def _matrix(block: Block, address: int, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells of a matrix in tensor memory, and a view of it as [band, lane, column].

    A matrix of 64 rows takes 16 lanes from each warp's 32: the lower or the upper ones.
    """
    lane, column = divmod(address, 1 << 16)
    if lane not in ((0, BAND) if rows == 64 else (0,)):
        raise Hazard(f"a matrix of {rows} rows cannot start at lane {lane} of tensor memory")
    bands = slice(lane // BAND, None, LANES // rows)
    cells = block.tensor.cells(np.arange(LANES // BAND)[bands], np.arange(column, column + columns))
    return cells, block.tensor.words.reshape(-1, BAND, COLUMNS)[bands, :, column : column + columns]


def _issue(block: Block, warp: int, shape: _Shape, d: int, a: int, a_in_tensor: bool, b: int, adds: bool) -> None:
    shared, tensor = block.shared, block.tensor
    access = block.access(warp, Stream.MMA, async_proxy=True)
    right = descriptors.operand(b, shape.columns, shape.transpose_b, shape.kind, True)
    block.note_read(shared.shadow.read(shared.cells(right.chunks, CHUNK), access))
    if a_in_tensor:
        if shape.transpose_a or a >> 16 != d >> 16:
            raise Hazard("an A operand in tensor memory cannot be transposed, and must use the accumulator's lanes")
        a_cells, a_words = _matrix(block, a, shape.rows, _OPERAND_COLUMNS)
        block.note_read(tensor.shadow.read(a_cells, access))
    else:
        left = descriptors.operand(a, shape.rows, shape.transpose_a, shape.kind, True)
        block.note_read(shared.shadow.read(shared.cells(left.chunks, CHUNK), access))
    cells, words = _matrix(block, d, shape.rows, shape.columns)
    block.note_read(not adds or bool(tensor.shadow.writes[cells].all()))
    tensor.write(cells, access, pipeline=hash((warp, d, shape.rows, shape.columns)))

    def finish() -> None:
        rows = matrix_elements(a_words.reshape(shape.rows, -1), shape.kind) if a_in_tensor else left.values(shared)
        product = ((-rows if shape.negated else rows) @ right.values(shared).T).reshape(words.shape)
        accumulator = words.view(np.float32)
        accumulator[...] = accumulator + product if adds else product

    block.queues[Stream.MMA, warp].append(Work(block.pc, finish))


@decodes("tcgen05.mma")
def multiply(d: Decoding) -> Run:
    d.require("cta_group::1")
    family = d.choice("kind::f16", "kind::tf32")
    result, a, b, descriptor, adds = d.take_operands(5)
    a_in_tensor = a.startswith("[")
    results = d.address(result)
    lefts = d.address(a) if a_in_tensor else d.source(a, "b64").view
    rights, shapes, accumulates = d.source(b, "b64"), d.source(descriptor, "b32"), d.source(adds, "pred")

    def run(block: Block, mask: Mask) -> None:
        for thread in mask.nonzero()[0].tolist():
            shape = _shape(int(shapes[thread]), family)
            operands = int(results()[thread]), int(lefts()[thread]), a_in_tensor, int(rights[thread])
            _issue(block, thread // WARP, shape, *operands, bool(accumulates[thread]))

    return run


@decodes("tcgen05.commit")
def commit(d: Decoding) -> Run:
    """Signals the mbarrier when the MMAs that this warp has issued are complete. It covers no other warp's."""
    d.require("cta_group::1", "mbarrier::arrive::one", "b64")
    d.option("shared::cluster")
    addresses = d.address(d.take_operands(1)[0])

    def run(block: Block, mask: Mask) -> None:
        for thread in mask.nonzero()[0].tolist():
            warp = thread // WARP
            barrier = block.mbarrier(int(addresses()[thread]), np.array([warp]))
            known = block.order.release(np.array([warp]))
            known[block.order.agent(Stream.MMA, warp)] = block.order.commit(Stream.MMA, warp)
            barrier.begin_commit()
            work = Work(block.pc, functools.partial(barrier.end_commit, known), signals=barrier)
            block.queues[Stream.MMA, warp].append(work)

    return run
