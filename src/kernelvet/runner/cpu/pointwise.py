"""Operations that treat each lane alone: constants, arithmetic, comparisons and casts."""

import re
from collections.abc import Callable

import numpy as np

from kernelvet.runner.cpu import libdevice
from kernelvet.runner.cpu.formats import Array, format_of, same, to_integer, unsigned
from kernelvet.runner.cpu.state import cannot_run
from kernelvet.runner.cpu.ttir import Op

Function = Callable[..., Array]
Priced = tuple[Function, float]  # and its cost for each lane of the result


def _divide(a: Array, b: Array) -> Array:
    if a.min() >= 0 and b.min() > 0:
        return a // b
    return (a - np.fmod(a, b)) // b


def _remainder(a: Array, b: Array) -> Array:
    # numpy vectorises division by one number, but not the remainder.
    return a - a // b * b if b.size == 1 and a.min() >= 0 and b.item() > 0 else np.fmod(a, b)


def _as_unsigned(function: Function) -> Function:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


_INTEGER: dict[str, Priced] = {
    "arith.addi": (np.add, 0.4),
    "arith.subi": (np.subtract, 0.4),
    "arith.muli": (np.multiply, 0.4),
    "arith.divsi": (_divide, 1.5),
    "arith.remsi": (_remainder, 2),
    "arith.divui": (_as_unsigned(np.floor_divide), 1.5),
    "arith.remui": (_as_unsigned(np.remainder), 3),
    "arith.shli": (np.left_shift, 0.4),
    "arith.shrsi": (np.right_shift, 0.4),
    "arith.shrui": (_as_unsigned(np.right_shift), 0.4),
    "arith.maxsi": (np.maximum, 0.5),
    "arith.minsi": (np.minimum, 0.5),
    "arith.maxui": (_as_unsigned(np.maximum), 0.5),
    "arith.minui": (_as_unsigned(np.minimum), 0.5),
    "math.absi": (np.abs, 0.4),
    "tt.mulhiui": (libdevice.multiply_high, 3),
}
_ANY_TYPE: dict[str, Priced] = {
    "arith.andi": (np.bitwise_and, 0.3),
    "arith.ori": (np.bitwise_or, 0.3),
    "arith.xori": (np.bitwise_xor, 0.3),
    "arith.negf": (np.negative, 0.4),
    "math.absf": (np.abs, 0.4),
    "arith.maxnumf": (np.fmax, 1),
    "arith.minnumf": (np.fmin, 1),
    "arith.maximumf": (np.maximum, 1),
    "arith.minimumf": (np.minimum, 1),
}
_ROUNDED: dict[str, Priced] = {
    "arith.addf": (np.add, 0.4),
    "arith.subf": (np.subtract, 0.4),
    "arith.mulf": (np.multiply, 0.4),
    "arith.divf": (np.divide, 0.5),
    "arith.remf": (np.fmod, 10),
    "tt.precise_divf": (np.divide, 0.5),
    "tt.precise_sqrt": (np.sqrt, 0.5),
} | {
    f"math.{name}": (libdevice.FLOAT[name], 2)
    for name in ("ceil", "cos", "erf", "exp", "exp2", "floor", "fma", "log", "log2", "rsqrt", "sin", "sqrt", "tanh")
}
_ORDER: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def _signed_bit(x: Array) -> Array:
    return -x.view(np.int8)


def _integer(op: Op) -> Priced:
    function, cost = _INTEGER[op.name]
    if op.types[-1].element != "i1":
        return function, cost
    widen = _signed_bit if op.name.endswith("si") else unsigned
    return (lambda *xs: (function(*map(widen, xs)) & 1).view(np.bool_)), cost


def _rounded(op: Op, function: Function, cost: float) -> Priced:
    form = format_of(op.types[-1].element)
    if form.narrow:
        return (lambda *xs: form.round(function(*xs))), cost + 4
    return function, cost


def _compare_integers(op: Op) -> Priced:
    predicate = op.keyword
    order = _ORDER[predicate[-2:]]
    if predicate[0] == "u":
        return (lambda a, b: order(unsigned(a), unsigned(b))), 0.3
    if predicate[0] == "s" and op.types[-1].element == "i1":
        return (lambda a, b: order(b, a)), 0.3  # a set bit is -1
    return order, 0.3


def _compare_floats(op: Op) -> Priced:
    def ordered(relation: str) -> Function:
        if relation == "ne":
            return lambda a, b: (a < b) | (a > b)
        return (lambda a, b: (a == a) & (b == b)) if relation == "rd" else _ORDER[relation]

    predicate = op.keyword
    if predicate[0] == "o":
        return ordered(predicate[1:]), 0.3
    opposite = ordered("rd" if predicate == "uno" else _OPPOSITE[predicate[1:]])
    return (lambda a, b: ~opposite(a, b)), 0.4


def select(condition: Array, a: Array, b: Array) -> Array:
    """Chooses lane by lane, or program by program if the condition is a scalar."""
    if condition.size == 1:
        return a if condition.item() else b
    return np.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


def _clamp(op: Op) -> Priced:
    low, high = (np.maximum, np.minimum) if op.attribute("propagateNan") == "all" else (np.fmax, np.fmin)
    return (lambda x, lower, upper: high(low(x, lower), upper)), 2


def _cast(op: Op) -> Priced:
    source, target = format_of(op.types[0].element), format_of(op.types[-1].element)
    kind = op.name.split(".")[1]
    if kind == "bitcast":
        return (lambda x: target.decode(source.encode(x).view(target.stored))), 2 * (source.narrow or target.narrow)
    if target.held is np.bool_:
        return (lambda x: (x.astype(np.int8) & 1).view(np.bool_)), 1
    if kind in ("fptosi", "fptoui"):
        return (lambda x: to_integer(x, target.held, kind == "fptosi")), 2
    if kind in ("extui", "uitofp"):
        return (lambda x: target.convert(unsigned(x))), 0.5 + 4 * target.narrow
    if source.held is np.bool_:
        return (lambda x: target.convert(_signed_bit(x))), 0.5
    if op.attribute("rounding", "rtne") == "rtz":
        return target.truncate, 10
    if source.narrow and target.held is np.float32 and target.size > source.size:
        return same, 0
    if source.held is np.float64 and target.stored is np.float16:  # through float32 it would round twice
        return (lambda x: target.decode(x.astype(np.float16))), 4
    return target.convert, 0.5 + 4 * target.narrow


def _inline_asm(op: Op) -> Priced:
    source = op.text.split('"')[1]
    found = re.fullmatch(r"\s*(\w+)\.(?:approx|rn|full)(\.ftz)?\.f32\s+\$0\s*,\s*\$1(\s*,\s*\$2)?\s*;\s*", source)
    plain = op.attribute("packed_element") == "1" and all(each.element == "f32" for each in op.types)
    if not (found and plain and found[1] in libdevice.PTX and len(op.operands) == 1 + bool(found[3])):
        raise cannot_run(f"the inline assembly {source!r}")
    function = libdevice.PTX[found[1]]
    if found[2]:
        return (lambda *xs: libdevice.flush(function(*map(libdevice.flush, xs)))), 5
    return function, 2


_CASTS = ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi", "fptoui", "bitcast")
BUILDERS: dict[str, Callable[[Op], Priced]] = {
    **dict.fromkeys(_INTEGER, _integer),
    **dict.fromkeys(_ANY_TYPE, lambda op: _ANY_TYPE[op.name]),
    **dict.fromkeys(_ROUNDED, lambda op: _rounded(op, *_ROUNDED[op.name])),
    **dict.fromkeys([f"arith.{name}" for name in _CASTS] + ["tt.bitcast", "tt.fp_to_fp"], _cast),
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.select": lambda op: (select, 1.5),
    "tt.addptr": lambda op: (np.add, 1),
    "tt.clampf": _clamp,
    "tt.extern_elementwise": lambda op: (libdevice.lookup(op.attribute("symbol"), op.types[-1].element), 4),
    "tt.elementwise_inline_asm": _inline_asm,
}


def constant(op: Op) -> Array | None:
    """The value of an operation that is the same in every program and every launch, or None for any other."""
    if op.name == "tt.make_range":
        return np.arange(int(op.attribute("start")), int(op.attribute("end")), dtype=np.int32)[None]
    if op.name not in ("arith.constant", "ub.poison"):
        return None
    if not op.types:
        return np.array(["true" in op.text])
    kind = op.types[-1]
    form, splat = format_of("i64" if kind.pointer else kind.element), (1,) * (1 + len(kind.shape))
    if op.name == "ub.poison":
        return np.zeros(splat, form.held)
    literal = re.sub(r"\{.*\}", "", op.text).rpartition(":")[0]
    if '"' in literal:
        raise cannot_run("a constant table")
    items = []
    for word in re.sub(r"dense|[<>\[\],]", " ", literal).split():
        if word in ("true", "false"):
            items.append(np.array([word == "true"]))
        elif word.startswith("0x"):
            items.append(form.decode(np.array([int(word, 16)], f"u{form.size}").view(form.stored)))
        else:
            items.append(form.convert(np.array([int(word) if kind.element[0] == "i" else float(word)])))
    return np.concatenate(items).reshape(splat if len(items) == 1 else (1, *kind.shape))
