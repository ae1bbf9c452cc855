"""Constant propagation agrees with plain integers, and never claims a bit that it cannot know."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelvet.ptx.flow import Flow
from kernelvet.ptx.syntax import parse

WORD = 2**32


def signed(x):
    return x - WORD * (x >= WORD // 2)


OPERATIONS = {
    "add.s32 %z, %a, %b": lambda a, b: a + b,
    "sub.s32 %z, %a, %b": lambda a, b: a - b,
    "neg.s32 %z, %a": lambda a, b: -a,
    "not.b32 %z, %a": lambda a, b: ~a,
    "and.b32 %z, %a, %b": lambda a, b: a & b,
    "or.b32 %z, %a, %b": lambda a, b: a | b,
    "xor.b32 %z, %a, %b": lambda a, b: a ^ b,
    "mad.lo.s32 %z, %a, %b, -010": lambda a, b: a * b - 8,
    "mul.wide.s32 %w, %a, %b; mov.b64 {%low, %z}, %w": lambda a, b: signed(a) * signed(b) >> 32,
    "or.b32 %b, %b, 1; rem.u32 %z, %a, %b": lambda a, b: a % (b | 1),
    "or.b32 %b, %b, 1; div.u32 %z, %a, %b": lambda a, b: a // (b | 1),
    "and.b32 %b, %b, 63; shl.b32 %z, %a, %b": lambda a, b: a << (b & 63),
    "and.b32 %b, %b, 63; shr.u32 %z, %a, %b": lambda a, b: a >> (b & 63),
    "and.b32 %b, %b, 63; shr.s32 %z, %a, %b": lambda a, b: signed(a) >> (b & 63),
    "bfe.u32 %z, %a, 4, 14": lambda a, b: a >> 4 & 0x3FFF,
    "bfe.s32 %z, %a, 28, 4": lambda a, b: signed(a) >> 28,
    "cvt.s64.s32 %w, %a; shr.u64 %w, %w, 16; cvt.u32.u64 %z, %w": lambda a, b: signed(a) >> 16,
    "mov.b64 %w, {%a, %b}; shr.b64 %w, %w, 8; cvt.u32.u64 %z, %w": lambda a, b: (a | b << 32) >> 8,
    "setp.lt.s32 %p, %a, %b; selp.b32 %z, %a, %b, %p": lambda a, b: min(signed(a), signed(b)),
    "setp.hs.u32 %p, %a, %b; mov.b32 %z, %a; @!%p mov.b32 %z, %b": max,
    "setp.ne.b32 %p, %a, %b; selp.b32 %z, 0b101, 0x6U, %p": lambda a, b: 5 if a != b else 6,
}
NUMBERS = st.integers(0, WORD - 1) | st.sampled_from([0, 1, 31, WORD // 2, WORD - 1])


def evaluated(code):
    (function,) = parse(f".entry k() .reqntid 64 {{ {code}; ret; }}").functions
    return Flow(function).read("%z", function.instructions[-1]).field(0, 32)


def partly_known(register, number, hidden):
    return f"and.b32 {register}, %unknown, {hidden}; or.b32 {register}, {register}, {number & ~hidden};"


@pytest.mark.parametrize("code", OPERATIONS)
@settings(max_examples=20)
@given(a=NUMBERS, b=NUMBERS, hidden=st.tuples(NUMBERS, NUMBERS))
def test_arithmetic(code, a, b, hidden):
    expected = OPERATIONS[code](a, b) % WORD
    assert evaluated(f"mov.b32 %a, {a}; mov.b32 %b, {b}; {code}").single() == expected
    value, known = evaluated(partly_known("%a", a, hidden[0]) + partly_known("%b", b, hidden[1]) + code)
    assert expected & int(known[0]) == int(value[0])


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("mov.b32 %z, 5; @%unknown bra on; mov.b32 %z, 5; on: bar.sync %z", 5),
        ("mov.b32 %z, 5; @%unknown bra on; mov.b32 %z, 6; on: bar.sync 0", None),
        ("mov.b32 %z, 5; top: add.s32 %z, %z, 4; @%unknown bra top", None),
        ("mov.b32 %z, 5; @%unknown ld.global.b32 %z, [%x]", None),
        ("mov.b32 %z, 5; ld.global.v2.b32 {%y, %z}, [%x]", None),
        ("mov.b32 %z, 5; st.global.b32 [%z], %y", 5),
        ("add.f32 %z, 1, 2", None),
    ],
)
def test_paths_and_memory(code, expected):
    assert evaluated(code).single() == expected


def test_each_thread_has_its_own_value():
    value, _ = evaluated("mov.u32 %a, %tid.x; shfl.sync.idx.b32 %b|%p, %a, 3, 31, -1; add.s32 %z, %b, %laneid")
    assert value.tolist() == [thread + 3 for thread in range(64)]
