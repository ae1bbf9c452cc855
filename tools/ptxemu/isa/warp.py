"""Instructions in which the threads of a warp exchange values."""

import numpy as np

from ptxemu.errors import Unsupported
from ptxemu.isa.decoding import Decoding, Run, Step, decodes, elements, whole_warps_in
from ptxemu.isa.formats import matrix_elements
from ptxemu.machine.block import Block
from ptxemu.machine.registers import WARP, Mask


def _among_all(d: Decoding, run: Run) -> Step:
    """The step of an instruction whose last operand names the threads that take part."""
    members = d.source(d.operands[-1], "s32")

    def checked(block: Block, mask: Mask) -> None:
        if (members[mask] != -1).any():
            raise Unsupported("a member mask that leaves threads out")
        run(block, mask)

    return Step(checked, whole_warps=True)


@decodes("shfl.sync")
def shuffle(d: Decoding) -> Step:
    mode = d.choice("up", "down", "bfly", "idx")
    d.require("b32")
    results, value, which, packed, _ = d.take_operands(5)
    result, _, flag = results.partition("|")
    target, in_range_target = d.target(result, "b32"), d.target(flag or "_", "pred")
    values, operand = d.source(value, "b32"), d.source(which, "s32")
    thread = np.arange(d.threads)
    lane = thread % WARP
    clamp, segment = d.number(packed) % WARP, (d.number(packed) >> 8) % WARP
    bound = lane & segment | clamp & ~segment
    source_lane = {
        "up": lambda b: lane - b,
        "down": lambda b: lane + b,
        "bfly": lambda b: lane ^ b,
        "idx": lambda b: lane & segment | b & ~segment,
    }[mode]

    def run(block: Block, mask: Mask) -> None:
        source = source_lane(operand & (WARP - 1))
        in_range = source >= bound if mode == "up" else source <= bound
        np.copyto(target, values.take(thread + (source - lane) * in_range), "unsafe", mask)
        np.copyto(in_range_target, in_range, "unsafe", mask)

    return _among_all(d, run)


@decodes("elect.sync")
def elect(d: Decoding) -> Step:
    leader, chosen = d.take_operands(2)[0].split("|")
    leader_target, chosen_target = d.target(leader, "b32"), d.target(chosen, "pred")
    first_lane = np.arange(d.threads) % WARP == 0

    def run(block: Block, mask: Mask) -> None:
        leader_target[mask] = 0
        np.copyto(chosen_target, first_lane, "unsafe", mask)

    return _among_all(d, run)


@decodes("redux.sync")
def reduce(d: Decoding) -> Step:
    operations: dict[str, np.ufunc] = {"add": np.add, "min": np.fmin, "max": np.fmax}
    operations |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    name, kind = d.choice(*operations), d.choice("u32", "s32", "b32", "f32")
    operation = {"min": np.minimum, "max": np.maximum}[name] if d.option("NaN") else operations[name]
    run = d.compute(kind, lambda a, _: np.repeat(operation.reduce(a.reshape(-1, WARP), axis=1), WARP), kind, "b32")
    return _among_all(d, run)


@decodes("ldmatrix", "stmatrix")
def move_matrices(d: Decoding) -> Step:
    """Threads 8i to 8i + 7 give the addresses of matrix i's rows. Thread t holds pair t % 4 of its row t // 4."""
    d.require("sync", "aligned", "m8n8", "b16")
    d.choice("shared", "shared::cta")
    count, transposed = int(d.choice("x1", "x2", "x4")[1]), d.option("trans")
    loads = d.name == "ldmatrix"
    listed, address = d.take_operands(2)[:: 1 if loads else -1]
    rows = [(d.target if loads else d.source)(name, "b32") for name in elements(listed)]
    addresses = d.address(address)
    if len(rows) != count:
        raise Unsupported(f"{len(rows)} registers for {count} matrices")

    def row_addresses(mask: Mask) -> tuple[np.ndarray, np.ndarray]:
        warps = whole_warps_in(mask)
        return addresses().reshape(-1, WARP)[warps, : 8 * count].ravel(), np.repeat(warps, 8 * count)

    def oriented(data: np.ndarray) -> np.ndarray:
        matrices = data.view(np.uint16).reshape(-1, count, 8, 8)
        return np.ascontiguousarray(matrices.swapaxes(2, 3)) if transposed else matrices

    def load(block: Block, mask: Mask) -> None:
        starts, warps = row_addresses(mask)
        block.note_read(block.shared.shadow.read(block.shared.cells(starts, 16), block.access(warps)))
        pairs = oriented(block.shared.get(starts, 16)).view(np.uint32)
        for matrix, row in enumerate(rows):
            row[mask] = pairs[:, matrix].ravel()

    def store(block: Block, mask: Mask) -> None:
        starts, warps = row_addresses(mask)
        pairs = np.stack([row[mask].reshape(-1, WARP) for row in rows], axis=1)
        block.shared.store(starts, oriented(pairs).view(np.uint8).reshape(-1, 16), block.access(warps))

    return Step(load if loads else store, whole_warps=True)


def a_fragments(registers: np.ndarray, kind: str) -> np.ndarray:
    """Each warp's 16 rows of an A operand, from its two or four registers: a row of `registers` for each."""
    # Axes: half of K, half of the rows, warp, row, thread of the quad.
    words = registers.reshape(-1, 2, registers.shape[1] // WARP, 8, 4).transpose(2, 1, 3, 0, 4)
    return matrix_elements(np.ascontiguousarray(words).reshape(len(words), 16, -1), kind)


def accumulator_registers(rows: np.ndarray) -> np.ndarray:
    """Each warp's 16 rows of a result, as a row for each accumulator register."""
    # Axes: warp, half of the rows, row, group of 8 columns, thread of the quad, column of the pair.
    values = rows.reshape(len(rows), 2, 8, -1, 4, 2)
    return values.transpose(3, 1, 5, 0, 2, 4).reshape(-1, len(rows) * WARP)


@decodes("mma.sync")
def multiply_matrices(d: Decoding) -> Step:
    d.require("aligned", "row", "col", "f32", "f32")
    d.choice("m16n8k16", "m16n8k8")
    kind = d.choice("bf16", "f16", "tf32")
    d.require(kind)
    result, *operands = d.take_operands(4)
    a, b, c = ([d.source(name, "b32") for name in elements(operand)] for operand in operands)
    targets = [d.target(name, "f32") for name in elements(result)]

    def run(block: Block, mask: Mask) -> None:
        whole_warps_in(mask)
        # Axes of B: half of K, warp, column, thread of the quad.
        words = np.array(b).reshape(len(b), -1, 8, 4).transpose(1, 2, 0, 3)
        columns = matrix_elements(np.ascontiguousarray(words).reshape(len(words), 8, -1), kind)
        product = a_fragments(np.array(a), kind) @ columns.swapaxes(1, 2)
        for target, values in zip(targets, accumulator_registers(product) + np.array(c).view(np.float32)):
            np.copyto(target, values, "unsafe", mask)

    return Step(run, whole_warps=True)
