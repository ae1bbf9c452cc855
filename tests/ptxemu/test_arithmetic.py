"""Single instructions against plain Python, and against a GPU where there is one."""

import math
import struct

import numpy as np
import ptxemu
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

THREADS = 128
_DECLARATIONS = """.reg .b64 A, B, C, D; .reg .b32 a, b, c, d, e; .reg .b16 x, y, z; .reg .pred p;
mov.b64 A, $1; mov.b64 B, $2; mov.b64 C, $3; cvt.u32.u64 a, A; cvt.u32.u64 b, B; cvt.u32.u64 c, C;
cvt.u16.u32 x, a; cvt.u16.u32 y, b;"""
_WIDENED = {"D": "", "d": "cvt.u64.u32 D, d;", "z": "cvt.u64.u16 D, z;", "p": "selp.u64 D, 1, 0, p;"}


@gluon.jit
def _apply(operands, out, TEXT: gl.constexpr):
    i = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    values = [gl.load(operands + i), gl.load(operands + 128 + i), gl.load(operands + 256 + i)]
    gl.store(out + i, gl.inline_asm_elementwise(TEXT, "=l,l,l,l", values, gl.int64, is_pure=False, pack=1))


def run(text, rows, device="cpu"):
    """Runs PTX with a row of three operands in each thread: A, B, C, or their low bits a, b, c and x, y."""
    result = text.rpartition(";")[2].split()[1][0]
    whole = f"{{ {_DECLARATIONS} {text}; {_WIDENED[result]} mov.b64 $0, D; }}"
    operands = torch.from_numpy(np.resize(np.array(rows, np.uint64), (THREADS, 3)).T.copy().view(np.int64))
    out = torch.zeros(THREADS, dtype=torch.int64, device=device)
    _apply[(1,)](operands.to(device), out, whole)
    return out.cpu().numpy().view(np.uint64).tolist()[: len(rows)], {"D": 64, "d": 32, "z": 16, "p": 1}[result]


def emulated(text, rows, arch=100):
    with ptxemu.emulate(arch):
        return run(text, rows)


def u(value, bits=32):
    return value % 2**bits


def s(value, bits=32):
    return u(value + 2 ** (bits - 1), bits) - 2 ** (bits - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def signed_field(a, start, length):
    bit = [u(a) >> min(start + min(i, length - 1), 31) & 1 for i in range(32)] if length else []
    return sum(value << i for i, value in enumerate(bit))


def permuted(a, b, c):
    source = struct.pack("<II", u(a), u(b))
    picks = [c >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(bytes(255 * (source[n & 7] >> 7) if n & 8 else source[n] for n in picks), "little")


INTEGER = {
    "sub.s16 z, x, y": lambda a, b, c: a - b,
    "mad.lo.s64 D, A, B, C": lambda a, b, c: a * b + c,
    "mad.wide.s32 D, a, b, C": lambda a, b, c: s(a) * s(b) + c,
    "mul.wide.u16 d, x, y": lambda a, b, c: u(a, 16) * u(b, 16),
    "mul.hi.s32 d, a, b": lambda a, b, c: s(a) * s(b) >> 32,
    "mul.hi.u64 D, A, B": lambda a, b, c: a * b >> 64,
    "or.b32 b, b, 1; div.s32 d, a, b": lambda a, b, c: quotient(s(a), s(b | 1)),
    "or.b64 B, B, 1; rem.s64 D, A, B": lambda a, b, c: a - (b | 1) * quotient(s(a, 64), s(b | 1, 64)),
    "min.s32 d, a, b": lambda a, b, c: min(s(a), s(b)),
    "max.u64 D, A, B": lambda a, b, c: max(a, b),
    "shl.b32 d, a, b": lambda a, b, c: a << min(u(b), 32),
    "shr.s32 d, a, b": lambda a, b, c: s(a) >> u(b),
    "shr.u64 D, A, b": lambda a, b, c: a >> u(b),
    "shr.s16 z, x, b": lambda a, b, c: s(a, 16) >> u(b),
    "shf.l.wrap.b32 d, a, b, c": lambda a, b, c: (u(b) << 32 | u(a)) << c % 32 >> 32,
    "shf.r.clamp.b32 d, a, b, c": lambda a, b, c: (u(b) << 32 | u(a)) >> min(u(c), 32),
    "bfe.u32 d, a, b, c": lambda a, b, c: u(u(a) >> u(b, 8), u(c, 8)),
    "bfe.s32 d, a, b, c": lambda a, b, c: signed_field(a, u(b, 8), u(c, 8)),
    "bfi.b32 d, a, b, c, 7": lambda a, b, c: b & ~(127 << u(c, 8)) | (a & 127) << u(c, 8),
    "lop3.b32 d, a, b, c, 0xCA": lambda a, b, c: a & b | ~a & c,
    "prmt.b32 d, a, b, c": permuted,
    "clz.b32 d, a": lambda a, b, c: 32 - u(a).bit_length(),
    "popc.b64 d, A": lambda a, b, c: a.bit_count(),
    "cvt.s64.s16 D, x": lambda a, b, c: s(a, 16),
    "cvt.s32.s8 d, a": lambda a, b, c: s(a, 8),
    "setp.lt.s32 p, a, b": lambda a, b, c: s(a) < s(b),
    "setp.hs.u64 p, A, B": lambda a, b, c: a >= b,
    "mov.b64 {d, e}, A; mov.b64 D, {e, b}": lambda a, b, c: a >> 32 | b << 32,
}


def number(bits):
    return struct.unpack("<f", struct.pack("<I", u(bits)))[0]


def bits_of(value, dtype=torch.float32):
    """PyTorch does the rounding."""
    rounded = torch.tensor([value], dtype=torch.float64).to(dtype)
    return int.from_bytes(rounded.view(torch.uint8).numpy().tobytes(), "little")


def toward_zero(value):
    nearest = bits_of(value)
    return nearest - (abs(number(nearest)) > abs(value))


def brain(value):
    return bits_of(value, torch.bfloat16)


def whole(value):
    return max(-(2**31), min(2**31 - 1, math.trunc(value)))


FLOATING = {
    "fma.rn.f32 d, a, b, c": lambda a, b, c: bits_of(number(a) * number(b) + number(c)),
    "mul.rz.f32 d, a, b": lambda a, b, c: toward_zero(number(a) * number(b)),
    "div.rn.f32 d, a, b": lambda a, b, c: bits_of(number(a) / number(b)),
    "max.f32 d, a, b": lambda a, b, c: bits_of(max(number(a), number(b))),
    "mul.ftz.f32 d, a, 0f00800000": lambda a, b, c: bits_of(number(a) * 2.0**-126 * (abs(number(a)) >= 1)),
    "cvt.sat.f32.f32 d, a": lambda a, b, c: bits_of(min(max(number(a), 0), 1)),
    "cvt.rn.bf16x2.f32 d, a, b": lambda a, b, c: brain(number(a)) << 16 | brain(number(b)),
    "cvt.rn.f16.f32 z, a": lambda a, b, c: bits_of(number(a), torch.float16),
    "cvt.rzi.s32.f32 d, a": lambda a, b, c: whole(number(a)),
    "cvt.rn.f32.s32 d, a": lambda a, b, c: bits_of(s(a)),
    "mov.b32 {y, x}, a; cvt.f32.bf16 d, x": lambda a, b, c: a & 0xFFFF0000,
    "mov.b32 {z, x}, a; mov.b32 {z, y}, b; mul.rn.bf16 z, x, y": (
        lambda a, b, c: brain(number(a & 0xFFFF0000) * number(b & 0xFFFF0000))
    ),
    "setp.lt.f32 p, a, b": lambda a, b, c: number(a) < number(b),
    "setp.geu.f32 p, a, 0f7FC00000": lambda a, b, c: True,
    "setp.ne.f32 p, a, 0f7FC00000": lambda a, b, c: False,
}
BLACKWELL_ONLY = {
    "sub.f32x2 D, A, B": lambda a, b, c: (
        bits_of(number(a >> 32) - number(b >> 32)) << 32 | bits_of(number(a) - number(b))
    ),
}
APPROXIMATE = {
    "ex2.approx.ftz.f32 d, a": lambda a: 2**a,
    "lg2.approx.f32 d, a": math.log2,
    "rsqrt.approx.ftz.f32 d, a": lambda a: a**-0.5,
    "sqrt.approx.ftz.f32 d, a": math.sqrt,
    "rcp.approx.ftz.f32 d, a": lambda a: 1 / a,
    "div.full.f32 d, 0f40400000, a": lambda a: 3 / a,
}
# The lane whose value each lane gets.
SHUFFLES = {
    "shfl.sync.bfly.b32 d, a, 5, 31, -1": lambda lane: lane ^ 5,
    "shfl.sync.up.b32 d, a, 3, 0, -1": lambda lane: lane - 3 if lane >= 3 else lane,
    "shfl.sync.down.b32 d, a, 3, 31, -1": lambda lane: lane + 3 if lane < 29 else lane,
    "shfl.sync.idx.b32 d, a, 34, 31, -1": lambda lane: 2,
    "shfl.sync.idx.b32 d, a, 2, 0x181f, -1": lambda lane: lane // 8 * 8 + 2,
}

EDGES = [2**bits + offset for bits in (7, 15, 31, 32, 63) for offset in (-1, 0, 1)] + [2**64 - 1]
INTEGERS = st.integers(0, 2**64 - 1) | st.integers(0, 70) | st.sampled_from(EDGES)
_MAGNITUDES = st.floats(2.0**-40, 2.0**40, width=32) | st.sampled_from([1 + 2.0**-8, 1 + 3 * 2.0**-8, 65520.0])
_NUMBERS = st.builds(lambda magnitude, sign: bits_of(magnitude * sign), _MAGNITUDES, st.sampled_from([1, -1]))
FLOAT_PAIRS = st.builds(lambda low, high: high << 32 | low, _NUMBERS, _NUMBERS)


def rows_of(values):
    return st.lists(st.tuples(values, values, values), min_size=3, max_size=6)


def assert_matches(text, reference, rows):
    got, bits = emulated(text, rows)
    assert got == [u(reference(*row), bits) for row in rows]


@pytest.mark.parametrize("text", INTEGER)
@settings(max_examples=15)
@given(rows=rows_of(INTEGERS))
def test_integer_instruction(text, rows):
    assert_matches(text, INTEGER[text], rows)


@pytest.mark.parametrize("text", FLOATING | BLACKWELL_ONLY)
@settings(max_examples=15)
@given(rows=rows_of(FLOAT_PAIRS))
def test_floating_point_instruction(text, rows):
    assert_matches(text, (FLOATING | BLACKWELL_ONLY)[text], rows)


POSITIVE = [(bits_of(1.03**power), 0, 0) for power in range(-63, 128, 2)]


@pytest.mark.parametrize("text", APPROXIMATE)
def test_approximate_function(text):
    wanted = [APPROXIMATE[text](number(a)) for a, _, _ in POSITIVE]
    assert list(map(number, emulated(text, POSITIVE)[0])) == pytest.approx(wanted, rel=2e-7)


@pytest.mark.parametrize("text", SHUFFLES)
def test_shuffle(text):
    got, _ = emulated(text, [(thread, 0, 0) for thread in range(THREADS)])
    assert got == [thread // 32 * 32 + SHUFFLES[text](thread % 32) for thread in range(THREADS)]


def test_rounding_to_bfloat16_keeps_nan_and_overflows_to_infinity():
    got, _ = emulated("cvt.rn.bf16.f32 z, a", [(bits, 0, 0) for bits in (0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF)])
    assert got == [0x7FFF, 0x7FFF, 0x7F80]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sad.u32 d, a, b, c", "unknown instruction"),
        ("add.sat.s32 d, a, b", r"unknown modifier \.sat"),
        ("cvt.rn.relu.bf16x2.f32 d, a, b", r"unknown modifier \.relu"),
        ("mov.u32 d, %clock", "the operand %clock"),
        ("bra skip; brev.b32 d, a; skip: ; mov.b32 d, a", "unknown instruction"),  # though it is never reached
    ],
)
def test_what_is_not_known_is_an_error(text, message):
    with pytest.raises(ptxemu.Unsupported, match=rf"_apply, PTX line \d+ `.*` \(test_arithmetic.py:\d+\): {message}"):
        emulated(text, [(1, 2, 3)])


@pytest.mark.full
@pytest.mark.parametrize("text", [*INTEGER, *FLOATING, *APPROXIMATE, *SHUFFLES])
def test_assembler_accepts_the_instruction(text):
    with ptxemu.compile_only(90) as session:
        run(text, [(1, 2, 3)])
    assert session.kernels[0].asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("text", [*INTEGER, *FLOATING, *SHUFFLES])
def test_instruction_agrees_with_the_gpu_bit_for_bit(gpu_arch, text):
    generator = np.random.default_rng(0)
    if text in FLOATING:
        numbers = generator.normal(size=(THREADS, 6)) * 2.0 ** generator.integers(-20, 20, (THREADS, 6))
        rows = numbers.astype(np.float32).view(np.uint64)
    else:
        rows = generator.integers(0, 2**64, (THREADS, 3), np.uint64)
        rows[::2, 1:] %= 40  # amounts and positions that are in range, or nearly
    assert emulated(text, rows.tolist(), gpu_arch) == run(text, rows.tolist(), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("text", APPROXIMATE)
def test_approximate_function_agrees_with_the_gpu(gpu_arch, text):
    real = list(map(number, run(text, POSITIVE, "cuda")[0]))
    assert list(map(number, emulated(text, POSITIVE, gpu_arch)[0])) == pytest.approx(real, rel=1e-6, abs=3e-7)
