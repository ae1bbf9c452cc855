"""Tiled copies by the tensor memory accelerator, and their bulk groups."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ptxemu.errors import Hazard, Unsupported
from ptxemu.isa.decoding import Decoding, Run, decodes, elements, warps_in
from ptxemu.machine.block import Block, Work
from ptxemu.machine.order import Stream
from ptxemu.machine.parameters import TensorMap
from ptxemu.machine.registers import WARP, Mask
from ptxemu.machine.shared_memory import CHUNK, check_aligned, swizzled


@dataclass
class _Box:
    """One copy. The box is dense in shared memory, and only its elements `inside` the tensor have global addresses."""

    tensor_map: TensorMap
    chunks: np.ndarray
    inside: np.ndarray
    addresses: np.ndarray


@functools.lru_cache(maxsize=64)
def _box_offsets(box: tuple[int, ...]) -> list[np.ndarray]:
    """Each dimension's offsets, innermost first, shaped to broadcast over the box."""
    return list(np.indices(box[::-1], sparse=True))[::-1]


def _box(tensor_map: TensorMap, corner: list[int], shared_address: int) -> _Box:
    if len(corner) != len(tensor_map.shape):
        raise Hazard(f"{len(corner)} coordinates for a tensor map of rank {len(tensor_map.shape)}")
    if corner[0] * tensor_map.element % 16:
        raise Hazard(f"the box starts at element {corner[0]} of a row, which is not at a multiple of 16 bytes")
    if tensor_map.swizzle not in (0, tensor_map.box[0] * tensor_map.element):
        raise Unsupported("a box whose rows are narrower than its swizzle")
    check_aligned(np.array([shared_address]), 128, "shared")
    inside, addresses = np.array(True), np.array(tensor_map.address)
    dimensions = zip(corner, _box_offsets(tensor_map.box), tensor_map.shape, tensor_map.byte_strides)
    for start, offsets, size, stride in reversed(list(dimensions)):
        index = start + offsets
        inside = inside & ((index >= 0) & (index < size))
        addresses = addresses + index * stride  # wraps at 64 bits, as ragged descriptors need
    size = math.prod(tensor_map.box) * tensor_map.element
    chunks = swizzled(np.arange(shared_address, shared_address + size, CHUNK), tensor_map.swizzle)
    return _Box(tensor_map, chunks, inside.ravel(), addresses[inside])


@decodes("cp.async.bulk.tensor")
def copy_tile(d: Decoding) -> Run:
    rank = int(d.choice("1d", "2d", "3d", "4d", "5d")[0])
    spaces = ("global", "shared::cta", "shared::cluster")
    loads = [d.choice(*spaces) == "global", d.choice(*spaces) == "global"] == [False, True]
    d.require("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    d.option("tile")
    operands = d.take_operands(2 + loads + bool(d.option("L2::cache_hint")))
    shared, tile = operands[:2] if loads else operands[1::-1]
    map_name, *coordinate_names = elements(tile)
    if len(coordinate_names) != rank:
        raise Unsupported(f"{len(coordinate_names)} coordinates in {rank} dimensions")
    shared_addresses, maps = d.address(shared), d.source(map_name, "b64")
    coordinates = [d.source(name, "s32") for name in coordinate_names]
    barriers = d.address(operands[2]) if loads else None

    def run(block: Block, mask: Mask) -> None:
        for thread in mask.nonzero()[0].tolist():
            corner = [int(coordinate[thread]) for coordinate in coordinates]
            box = _box(block.parameters.tensor_map(int(maps[thread])), corner, int(shared_addresses()[thread]))
            if barriers is not None:
                _load(block, box, thread // WARP, int(barriers()[thread]))
            elif min(corner) < 0:
                raise Hazard(f"a TMA store cannot start at the negative coordinates {corner}")
            else:
                _store(block, box, thread // WARP)

    return run


def _load(block: Block, box: _Box, warp: int, barrier_address: int) -> None:
    element, instruction = box.tensor_map.element, block.instruction
    barrier = block.mbarrier(barrier_address, np.array([warp]))
    access = block.order.tma_load(barrier.agent, warp, block.pc)
    block.shared.shadow.write(block.shared.cells(box.chunks, CHUNK), access)
    buffer = block.memory.locate(box.addresses, element) if box.addresses.size else None
    if buffer is not None:
        block.memory.note_read(buffer, box.addresses, element, access)
    known = block.order.release(np.array([warp]))
    barrier.begin_load(instruction)

    def finish() -> None:
        data = np.full(box.inside.size, int.from_bytes(box.tensor_map.fill, "little"), f"u{element}")
        if buffer is not None:
            data[box.inside] = buffer.get(box.addresses, element).view(data.dtype)[:, 0]
        block.shared.put(box.chunks, data.view(np.uint8).reshape(-1, CHUNK))
        barrier.end_load(instruction, data.nbytes, known)

    block.queues[object()].append(Work(block.pc, finish, signals=barrier))  # loads finish in any order


def _store(block: Block, box: _Box, warp: int) -> None:
    element = box.tensor_map.element
    reading = block.access(warp, Stream.BULK_READ, async_proxy=True)
    block.note_read(block.shared.shadow.read(block.shared.cells(box.chunks, CHUNK), reading))
    if not box.addresses.size:
        return

    def contents() -> np.ndarray:
        return block.shared.get(box.chunks, CHUNK).view(f"u{element}").ravel()[box.inside][:, None].view(np.uint8)

    buffer = block.memory.locate(box.addresses, element)
    block.memory.note_write(buffer, box.addresses, contents(), block.access(warp, Stream.BULK_WRITE, async_proxy=True))
    group = int(block.order.now[block.order.agent(Stream.BULK_READ, warp)])
    work = Work(block.pc, lambda: buffer.put(box.addresses, contents()), group=group)
    block.queues[Stream.BULK_READ, warp].append(work)


@decodes("cp.async.bulk.commit_group")
def commit_group(d: Decoding) -> Run:
    def run(block: Block, mask: Mask) -> None:
        for warp in warps_in(mask).tolist():
            block.order.commit(Stream.BULK_READ, warp)
            block.order.commit(Stream.BULK_WRITE, warp)

    return run


@decodes("cp.async.bulk.wait_group")
def wait_group(d: Decoding) -> Run:
    only_reads, left_pending = d.option("read"), d.number(d.take_operands(1)[0])

    def run(block: Block, mask: Mask) -> None:
        for warp in warps_in(mask).tolist():
            block.finish_groups((Stream.BULK_READ, warp), block.order.wait(Stream.BULK_READ, warp, left_pending))
            if not only_reads:
                block.order.wait(Stream.BULK_WRITE, warp, left_pending)

    return run
