"""Converts to and from bfloat16 in pairs. The conversions of single numbers run at a fraction of the usual rate."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_ONE = gl.constexpr(0x3F80)
_HALVES = gl.constexpr("""{
.reg .b32 both, first, second;
cvt.rn.bf16x2.f32 both, $3, $2;
shl.b32 first, both, 16;
and.b32 second, both, 0xffff0000;
sub.f32 first, $2, first;
sub.f32 second, $3, second;
cvt.rn.bf16x2.f32 $1, second, first;
mov.b32 $0, both;
}""")

_ROUNDED = gl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")
_WIDENED = gl.constexpr("{ .reg .b32 both; mov.b32 both, $2; shl.b32 $0, both, 16; and.b32 $1, both, 0xffff0000; }")


@gluon.jit
def rounded(x):
    return gl.inline_asm_elementwise(_ROUNDED, "=r,r,r", [x], gl.bfloat16, is_pure=True, pack=2)


@gluon.jit
def widened(x):
    return gl.inline_asm_elementwise(_WIDENED, "=r,=r,r", [x], gl.float32, is_pure=True, pack=2)


@gluon.jit
def halves(x):
    """float32 x as the sum of two bfloat16 numbers."""
    return gl.inline_asm_elementwise(_HALVES, "=r,=r,r,r", [x], (gl.bfloat16, gl.bfloat16), is_pure=True, pack=2)


@gluon.jit
def ones_where(truth):
    return gl.where(truth, _ONE, 0).to(gl.int16).to(gl.bfloat16, bitcast=True)
