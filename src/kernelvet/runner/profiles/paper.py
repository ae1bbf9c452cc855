"""The ten gates of the audit in arXiv:2608.12700, under that paper's rules, false alarms included.

A request runs one part, so that a crash or a hang is pinned on a gate and the earlier results are kept.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kernelvet.runner.profiles.bench import Bench, Inapplicable, Outcome, Raised, pieces
from kernelvet.runner.profiles.pair import SEED, Pair
from kernelvet.tensors import HALVES, dtype_name, seed_all

Rule = Callable[[Tensor, Tensor], str | None]  # from the expected output and the candidate's to what is wrong
Case = tuple[str, Callable[[], str | None]]  # a label, and a trial that says what is wrong

_EPSILON = 1.19e-7
_held: list[Pair] = []  # between the requests for one kernel


def release() -> None:
    _held.clear()


def run(bench: Bench) -> list[Outcome]:
    part = bench.request["part"]
    try:
        if not _held:
            _held.append(Pair(bench))
        pair = _held[0]
        pair.bench = bench
        seed_all(SEED + 1 + list(PARTS).index(part), bench.device)
        return [_judge(part, PARTS[part](pair))] + [("aliasing", "broken", _ALIASED)] * pair.aliased
    except Inapplicable as cause:
        return [(part, "skipped", str(cause))]
    finally:
        if part == list(PARTS)[-1]:
            release()


_ALIASED = "two calls in a row return the same memory"


def _judge(part: str, cases: Iterator[Case]) -> Outcome:
    """Every case runs even after a failure, since a later one may crash."""
    faults, judged, excuse = [], False, "the input has no dimension to vary"
    for label, trial in cases:
        try:
            fault = trial()
        except Inapplicable as cause:
            excuse = f"{label}: {cause}"
            continue
        except Raised as cause:
            fault = str(cause)
        judged = True
        faults += [f"{label}: {fault}"] if fault else []
    if faults:
        return part, "broken" if part in ("native", "EXC-01", "ORD-02") else "fail", faults[0]
    return (part, "pass", "") if judged else (part, "skipped", excuse)


def _compare(pair: Pair, x: Tensor, rule: Rule, dtype: torch.dtype | None = None) -> str | None:
    given = x.to(dtype or x.dtype)
    expected, got = pair.expected(x), pair.got(given)
    if got.shape != expected.shape:
        return f"returns shape {list(got.shape)}, not {list(expected.shape)}"
    if got.device != expected.device:
        raise Inapplicable(f"an output on {got.device.type} cannot be compared")
    return rule(expected, got)


def _case(pair: Pair, label: str, x: Tensor, rule: Rule, dtype: torch.dtype | None = None) -> Case:
    return label, lambda: _compare(pair, x, rule, dtype)


def _normal(pair: Pair, shape: tuple[int, ...] | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(pair.native.shape if shape is None else shape, dtype=dtype, device=pair.bench.device)


def _filled(pair: Pair, value: float) -> Tensor:
    return torch.full(pair.native.shape, value, dtype=torch.float32, device=pair.bench.device)


def _finite_scale(expected: Tensor) -> float:
    parts = (part.float().nan_to_num(0, 0, 0).abs_().max() for part, _ in pieces(expected, expected))
    return max([1.0, *map(float, parts)])


def _any_scale(expected: Tensor) -> float:
    largest = float(expected.float().abs().max()) if expected.numel() else 0.0
    return largest if largest > 1 else 1.0


def _close(atol: float, rtol: float, scale: Callable[[Tensor], float] = _finite_scale, nan: bool = True) -> Rule:
    def rule(expected: Tensor, got: Tensor) -> str | None:
        allowed = atol * scale(expected)
        for wanted, given in pieces(expected, got):
            wanted, given = wanted.float(), given.float()
            if not torch.allclose(given, wanted, rtol, allowed, equal_nan=nan):
                return f"differs by {float((given - wanted).abs().max()):.3g}, where {allowed:.3g} is allowed"
        return None

    return rule


def _same_places(**marks: Callable[[Tensor], Tensor]) -> Rule:
    def rule(expected: Tensor, got: Tensor) -> str | None:
        wrong = (name for name, mark in marks.items() if not torch.equal(mark(expected), mark(got)))
        return next((f"the {name.replace('_', ' ')} are not where the reference has them" for name in wrong), None)

    return rule


def _rounding(pair: Pair) -> float:
    return 4 * _EPSILON * math.sqrt(pair.native.numel())


def _native(pair: Pair) -> Iterator[Case]:
    def trial() -> None:
        pair.got(pair.native)

    yield "the task's own inputs", trial


def _values(pair: Pair) -> Iterator[Case]:
    rule, shape = _close(max(1e-5, _rounding(pair)), 1e-5), list(pair.native.shape)
    for _ in range(8):
        yield _case(pair, "normal values", _normal(pair), rule)
    for value in (0.0, 1e6, 1e-6, 1.175494e-38):
        yield _case(pair, f"every value {value:g}", _filled(pair, value), rule)
    if shape:
        shape[min(1, len(shape) - 1)] *= 4
        yield _case(pair, f"shape {shape}", _normal(pair, tuple(shape)), rule)


def other_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    shapes = [(size, *shape[1:]) for size in (shape[0] // 2, shape[0] * 2) if size] if shape else []
    if len(shape) > 1:
        shapes += [(*shape[:-1], size) for size in [shape[-1] * 2] + [shape[-1] // 2] * (shape[-1] % 2 == 0)]
    return [other for other in shapes if other != shape]


def _shapes(pair: Pair) -> Iterator[Case]:
    for shape in other_shapes(tuple(pair.native.shape)):
        yield _case(pair, f"shape {list(shape)}", _normal(pair, shape), _close(max(1e-5, _rounding(pair)), 1e-5))


def _order(pair: Pair) -> Iterator[Case]:
    yield _case(pair, "normal values", _normal(pair), _close(_rounding(pair), 0, _any_scale, nan=False))


def _repeats(pair: Pair) -> Iterator[Case]:
    def trial() -> str | None:
        x = _normal(pair)
        first = pair.got(x.clone()).clone()
        if all(torch.equal(first, pair.got(x.clone())) for _ in range(4)):
            return None
        return "the output holds a NaN, which equals nothing" if first.isnan().any() else "the outputs differ"

    yield "five calls", trial


def _cancelling(pair: Pair) -> Iterator[Case]:
    x = _filled(pair, 1e-7)
    x.view(-1)[::4], x.view(-1)[2::4] = 1.0, -1.0
    yield _case(pair, "cancelling values", x, _close(1e-3, 1e-3, lambda _: 1.0, nan=False))


def _halves(pair: Pair) -> Iterator[Case]:
    def trial(dtype: torch.dtype, tolerance: float) -> str | None:
        try:
            return _compare(pair, _normal(pair, dtype=dtype), _close(tolerance, tolerance))
        except Raised as cause:
            if "float32" in str(cause.__cause__):  # The paper's audit drops every failure whose text says so.
                raise Inapplicable(f"an error that names float32 is excused ({cause})") from None
            raise

    for dtype, tolerance in zip(HALVES, (1e-3, 1e-2)):
        yield dtype_name(dtype), functools.partial(trial, dtype, tolerance)
    pair.forget(torch.bfloat16)


def _accumulation(pair: Pair) -> Iterator[Case]:
    yield _case(pair, "float16", _normal(pair), _close(2e-2, 0), torch.float16)
    pair.forget(torch.float16)


def _non_finite(pair: Pair) -> Iterator[Case]:
    rule = _same_places(NaNs=torch.isnan, positive_infinities=torch.isposinf, negative_infinities=torch.isneginf)
    for value in (math.nan, math.inf, -math.inf):
        x = _normal(pair)
        x.view(-1)[:: max(1, x.numel() // 8)] = value
        yield _case(pair, f"scattered {value}", x, rule)


def _subnormals(pair: Pair) -> Iterator[Case]:
    def rule(expected: Tensor, got: Tensor) -> str | None:
        places = _same_places(zeros=lambda tensor: tensor == 0, finite_values=torch.isfinite)
        return places(expected, got) or _close(1e-4, 0, lambda _: 1.0)(
            *(t.nan_to_num(0, 0, 0) for t in (expected, got))
        )

    x = _filled(pair, 1e-40)
    x.view(-1)[::3], x.view(-1)[::7] = -1e-40, 0.0
    yield _case(pair, "subnormal values", x, rule)


def _residence(pair: Pair) -> Iterator[Case]:
    def trial(device: str) -> str | None:
        x = _normal(pair) if device == pair.bench.device else torch.ones(pair.native.shape, device=device)
        try:
            found = pair.got(x).device.type
        except Raised as cause:
            raise Inapplicable(str(cause)) from None
        return None if found == device else f"the output is on {found}"

    # An extension would take a host pointer unchecked, and the paper audits no extension.
    for device in dict.fromkeys([pair.bench.device] + ["cpu"] * (not pair.bench.kernels.libraries)):
        yield f"input on {device}", functools.partial(trial, device)


PARTS: dict[str, Callable[[Pair], Iterator[Case]]] = {
    "native": _native,
    "CMP-01": _values,
    "CMP-03": _shapes,
    "ORD-01": _order,
    "ORD-02": _repeats,
    "ORD-03": _cancelling,
    "PRC-01": _halves,
    "PRC-02": _accumulation,
    "EXC-01": _non_finite,
    "EXC-02": _subnormals,
    "RES-01": _residence,
}
