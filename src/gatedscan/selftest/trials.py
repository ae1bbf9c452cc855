"""What is done with a case. Each trial returns plain values, with a "fault" that is None unless something is wrong."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gatedscan import chunked, portable
from gatedscan.native import stages, sweeps
from gatedscan.portable import plan
from gatedscan.selftest.case import SWEPT, Call, Case

TOLERANCE = 5e-3  # relative L2, against float64
TIMED = {"batch": 4, "tokens": 8192, "heads": 32}
_TIMINGS = 10

Result = dict[str, Any]


def compare(case: Case) -> Result:
    """Against the portable kernels, and after their forward pass, as `auto` has it on Blackwell."""
    return _against_portable(case, _small(case), portable.Stages())


def check(case: Case) -> Result:
    """Against float64. So are the portable kernels, which are what `auto` falls back on."""
    call = _small(case)
    wide = call.x._replace(**{name: y.double() for name, y in call.x._asdict().items() if y is not None})
    d_final = None if call.d_final is None else call.d_final.double()
    truth = chunked.backward(wide, call.settings, call.d_output.double(), d_final)
    true_output = chunked.forward(wide, call.settings)[0]

    def against_truth(way: portable.Passes) -> tuple[dict[str, float | None], list[str]]:
        output, _, kept = way.forward(call.x, call.settings)
        found, repeats = _twice(lambda: way.backward(call.x, call.settings, kept, call.d_output, call.d_final))
        errors = _errors(call, found, truth) | {"output": _relative_error(output, true_output)}
        return errors, _faults(errors, TOLERANCE, repeats)

    errors, faults = against_truth(_native(case, call))
    others, other_faults = against_truth(portable.Stages())
    faults += [f"the portable {fault}" for fault in other_faults]
    return {"fault": ", ".join(faults) or None, "errors": errors, "portable_errors": others}


def time(case: Case) -> Result:
    """The whole backward pass with each back end. They are compared too, as a race may need a busy GPU to show."""
    call = case.call([TIMED["tokens"]] * TIMED["batch"], TIMED["heads"], 1)
    result = _against_portable(case, call, _native(case, call))
    ways = {"native_ms": _native(case, call), "portable_ms": portable.Stages()}
    return result | {name: _milliseconds(_backward(call, way)) for name, way in ways.items()}


def lengths(case: Case) -> list[int]:
    """Three chunks and two, each with a ragged tail. For a sweep, a segment and a ragged tail come first."""
    return [(sweeps.SEGMENT if case.member in SWEPT else 128) + 22, 70]


def _native(case: Case, call: Call) -> portable.Passes:
    return stages.passes(call.x, case.scan_block)


def _small(case: Case) -> Call:
    """With enough heads that each program of the chunk stage takes several chunks. The sweeps have no such stage."""
    heads = -(-plan.gpu(torch.device(case.device)).multiprocessors // 4)
    return case.call(lengths(case), min(heads, 4) if case.member in SWEPT else heads, 2)


def _backward(call: Call, way: portable.Passes, forward: portable.Passes | None = None) -> Callable[[], list[Tensor]]:
    kept = (forward or way).forward(call.x, call.settings)[2]
    return lambda: way.backward(call.x, call.settings, kept, call.d_output, call.d_final)


def _twice(backward: Callable[[], list[Tensor]]) -> tuple[list[Tensor], bool]:
    found = backward()
    return found, all(map(torch.equal, found, backward()))


def _against_portable(case: Case, call: Call, forward: portable.Passes) -> Result:
    """The native kernels go first, or memory that they failed to write could still hold the portable ones' results."""
    found, repeats = _twice(_backward(call, _native(case, call), forward))
    errors = _errors(call, found, _backward(call, portable.Stages())())
    faults = _faults(errors, 2 * TOLERANCE, repeats)  # Each may be off, in opposite directions.
    return {"fault": ", ".join(faults) or None, "errors": errors}


def _errors(call: Call, found: list[Tensor], wanted: list[Tensor]) -> dict[str, float | None]:
    names = [f"d{name}" for name, y in call.x._asdict().items() if y is not None]
    return {name: _relative_error(*pair) for name, *pair in zip(names, found, wanted, strict=True)}


def _faults(errors: dict[str, float | None], tolerance: float, repeats: bool) -> list[str]:
    faults = [f"{name} is not finite" for name, error in errors.items() if error is None]
    faults += [f"{name} is off by {error:.1e}" for name, error in errors.items() if error and error > tolerance]
    return faults if faults or repeats else ["two runs differ"]


def _relative_error(found: Tensor, wanted: Tensor) -> float | None:
    error = (found.double() - wanted.double()).norm() / wanted.double().norm()
    return error.item() if error.isfinite() else None


def _milliseconds(work: Callable[[], object]) -> float:
    """The median, with the work queued ahead so that the GPU never waits for the host."""
    work()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMINGS + 1)]
    for mark in marks:
        work()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
