"""The two passes that carry a state from chunk to chunk.

    forward    U = T (w v - E S)        O = Q S + A U        S = fade S + Kd^T U
    reverse    dR = T^T (A^T dO + Kd dS)                     dS = fade dS + Q^T dO - E^T dR

A program takes BV value channels of one head of one sequence. It works on the transposes of these equations, so that
each product's left operand is the last one's result, still in registers, and its right operand comes straight from
memory. The state is a [BV, BK] float32 accumulator, with all of K in BK; shared memory holds STAGES chunks of input.

Unless channels decay apart, Q, E and Kd are q and k, and their multipliers are applied to the other operand.

The scale is `unit` times a power of two, and Q holds only the power, so that scaling rounds no operand. The reverse
pass therefore accumulates dS / unit, and hands it from one part of a sequence to the next in that form.
"""

import triton
import triton.language as tl

from gatedscan.portable.kernels import factors, tiles
from gatedscan.portable.kernels.matrices import load_inverse
from gatedscan.portable.kernels.products import dot, fits, halves, times_inverse


@triton.jit
def value_block(HV, V: tl.constexpr, BV: tl.constexpr):
    """This program's index among the states, sequence, head and first value channel."""
    blocks: tl.constexpr = (V + BV - 1) // BV
    index = tl.program_id(0) // blocks
    return index, index // HV, index % HV, tl.program_id(0) % blocks * BV


@triton.jit
def _store_rounded(states, index, column, state, K: tl.constexpr, V: tl.constexpr, HALVES: tl.constexpr, dtype):
    """The state in the inputs' dtype. Given `states`, it is stored; with two HALVES, so is what rounding lost."""
    high, low = halves(state, dtype)
    if states is not None:
        states += index * (HALVES * V * K) + column * K
        tiles.store(states, K, V - column, 0, K, high)
        if HALVES == 2:
            tiles.store(states + V * K, K, V - column, 0, K, low)
    return high


@triton.jit(do_not_specialize=["T", "HV", "scan_group", "part", "bits"])
def scan(
    Q, E, Kd, v, w, table, fade, pairs, initial, final, output, states, U, offsets,
    Q_stride, Kd_stride, v_stride, unit, T, HV, scan_group, part, bits,
    K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PLANES: tl.constexpr,
    HALVES: tl.constexpr, CHANNEL_G: tl.constexpr, ERASE: tl.constexpr, V_FIRST: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes whichever it is given: the output and final state, or each chunk's first state and U, for the backward."""
    dtype: tl.constexpr = v.dtype.element_ty
    index, n, head, column = value_block(HV, V, BV)
    start, length, first, shelf = tiles.sequence_part(n, offsets, T, part, bits, C)
    key_head = head // scan_group * K
    state = tiles.load_state(initial, index, column, K, V, BK, BV, V_FIRST)
    for step in tl.range(0, tl.cdiv(length, C), num_stages=STAGES):
        token = start + step * C
        count = length - step * C
        place = (first + step) * HV + head
        here = (token * HV + head) * V
        rounded = _store_rounded(states, (shelf + step) * HV + head, column, state, K, V, HALVES, dtype)
        keys = tiles.load(Kd + token * Kd_stride + key_head, Kd_stride, count, 0, K, C, BK)
        u = tl.trans(tiles.load(v + token * v_stride + head * V, v_stride, count, column, V, C, BV))

        if ERASE:
            if CHANNEL_G:
                erasers = tiles.load(E + token * Kd_stride + key_head, Kd_stride, count, 0, K, C, BK)
                held = dot(rounded, tl.trans(erasers))
            else:
                held = dot(rounded, tl.trans(keys)) * factors.row(table, place, factors.TO_E, C)[None, :]
            if w is None:
                u = (u.to(tl.float32) - held) * factors.row(table, place, factors.BETA, C)[None, :]
            else:
                write = tl.trans(tiles.load(w + here, HV * V, count, column, V, C, BV))
                u = u.to(tl.float32) * write.to(tl.float32) - held
            high, low = load_inverse(pairs + place * (PLANES * C * C), C, PLANES)
            if output is None:
                u = times_inverse(u, tl.trans(high), tl.trans(low))
            else:
                sound = fits(u, dtype)
                u = times_inverse(tl.where(sound, u, 0.0), tl.trans(high), tl.trans(low))
                u = tl.where(sound, u, float("nan"))
            if U is not None:
                tiles.store(U + here, HV * V, count, column, V, tl.trans(u.to(dtype)))

        if output is not None:
            queries = tiles.load(Q + token * Q_stride + key_head, Q_stride, count, 0, K, C, BK)
            out = dot(rounded, tl.trans(queries)) * unit
            if not CHANNEL_G:
                out *= factors.row(table, place, factors.TO_Q, C)[None, :]
            attention = tl.trans(tiles.load_square(pairs + place * (PLANES * C * C), C))
            if ERASE or dtype == tl.float32:
                # From a value channel's first overflow on, the results are NaN. Earlier ones must not feel it.
                t = tl.arange(0, C)[None, :]
                sound = t < tl.min(tl.where(fits(u, dtype), C, t), 1)[:, None]
                out = dot(tl.where(sound, u, 0.0).to(dtype), attention, tl.where(sound, out, float("nan")))
                u = tl.where(sound, u, float("nan"))
            else:
                out = dot(u.to(dtype), attention, out)
            tiles.store(output + here, HV * V, count, column, V, tl.trans(out.to(dtype)))

        if fade is not None:
            state *= factors.load_fade(fade, place, 0, K, BK)[None, :]
        if not CHANNEL_G:
            u = u.to(tl.float32) * factors.row(table, place, factors.TO_KD, C)[None, :]
        state = dot(u.to(dtype), keys, state)
    tiles.store_state(final, index, column, K, V, V_FIRST, state)


@triton.jit(do_not_specialize=["T", "HV", "scan_group", "part", "bits"])
def reverse_scan(
    Q, E, Kd, table, fade, pairs, d_output, d_final, d_initial, d_states, dR, offsets,
    Q_stride, Kd_stride, unit, final_unit, initial_unit, T, HV, scan_group, part, bits,
    K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PLANES: tl.constexpr,
    HALVES: tl.constexpr, CHANNEL_G: tl.constexpr, CHANNEL_B: tl.constexpr, ERASE: tl.constexpr,
    V_FIRST: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes dR, which is dv where nothing is erased, and the gradient of each chunk's last state."""
    dtype: tl.constexpr = d_output.dtype.element_ty
    index, n, head, column = value_block(HV, V, BV)
    start, length, first, shelf = tiles.sequence_part(n, offsets, T, part, bits, C)
    key_head = head // scan_group * K
    steps = tl.cdiv(length, C)
    d_state = tiles.load_state(d_final, index, column, K, V, BK, BV, V_FIRST) / final_unit
    for done in tl.range(0, steps, num_stages=STAGES):
        step = steps - 1 - done
        token = start + step * C
        count = length - step * C
        place = (first + step) * HV + head
        here = (token * HV + head) * V
        rounded = _store_rounded(d_states, (shelf + step) * HV + head, column, d_state * unit, K, V, HALVES, dtype)
        keys = tiles.load(Kd + token * Kd_stride + key_head, Kd_stride, count, 0, K, C, BK)
        queries = tiles.load(Q + token * Q_stride + key_head, Q_stride, count, 0, K, C, BK)
        d_out = tl.trans(tiles.load(d_output + here, HV * V, count, column, V, C, BV))

        d_r = dot(rounded, tl.trans(keys))
        if not CHANNEL_G:
            d_r *= factors.row(table, place, factors.TO_KD, C)[None, :]
        d_r = dot(d_out, tiles.load_square(pairs + place * (PLANES * C * C), C), d_r)
        if ERASE:
            d_r = times_inverse(d_r, *load_inverse(pairs + place * (PLANES * C * C), C, PLANES))
        tiles.store(dR + here, HV * V, count, column, V, tl.trans(d_r.to(dtype)))

        if fade is not None:
            d_state *= factors.load_fade(fade, place, 0, K, BK)[None, :]
        if not CHANNEL_G:
            d_out = (d_out.to(tl.float32) * factors.row(table, place, factors.TO_Q, C)[None, :]).to(dtype)
        d_state = dot(d_out, queries, d_state)
        if ERASE:
            if not CHANNEL_B:
                d_r *= factors.row(table, place, factors.BETA, C)[None, :]
            if CHANNEL_G:
                keys = tiles.load(E + token * Kd_stride + key_head, Kd_stride, count, 0, K, C, BK)
            else:
                d_r *= factors.row(table, place, factors.TO_E, C)[None, :]
            d_state = dot((d_r * (-1 / unit)).to(dtype), keys, d_state)
    tiles.store_state(d_initial, index, column, K, V, V_FIRST, d_state * initial_unit)
