"""What is done with a case. Each trial returns plain values, with a "fault" that is None unless something is wrong."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gatedscan import chunked, portable
from gatedscan.native import stages
from gatedscan.portable import plan
from gatedscan.selftest.case import Call, Case

TOLERANCE = 5e-3  # relative L2, against float64
TIMED = {"batch": 4, "tokens": 8192, "heads": 32}
_LENGTHS = [150, 70]  # three chunks and two, each with a ragged tail
_TIMINGS = 10

Result = dict[str, Any]


def compare(case: Case) -> Result:
    """Against the portable kernels, which may be off by as much in the other direction."""
    call = _small(case)
    return _judge(call, _native(case), _backward(call, portable.Stages())(), 2 * TOLERANCE)


def check(case: Case) -> Result:
    """Against float64."""
    call = _small(case)
    wide = call.x._replace(**{name: y.double() for name, y in call.x._asdict().items() if y is not None})
    d_final = None if call.d_final is None else call.d_final.double()
    truth = chunked.backward(wide, call.settings, call.d_output.double(), d_final)
    return _judge(call, _native(case), truth, TOLERANCE)


def time(case: Case) -> Result:
    """The whole backward pass with each back end."""
    call = case.call([TIMED["tokens"]] * TIMED["batch"], TIMED["heads"], 1)
    ways = {"native_ms": _native(case), "portable_ms": portable.Stages()}
    return {"fault": None, **{name: _milliseconds(_backward(call, way)) for name, way in ways.items()}}


def _native(case: Case) -> portable.Stages:
    return stages.Stages(case.scan_block)


def _small(case: Case) -> Call:
    """With enough heads that each program of the chunk stage takes several chunks."""
    return case.call(_LENGTHS, -(-plan.gpu(torch.device(case.device)).multiprocessors // 4), 2)


def _backward(call: Call, way: portable.Stages) -> Callable[[], list[Tensor]]:
    pairs = portable.forward(call.x, call.settings)[2]
    return lambda: portable.backward(call.x, call.settings, pairs, call.d_output, call.d_final, way)


def _judge(call: Call, way: portable.Stages, wanted: list[Tensor], tolerance: float) -> Result:
    backward = _backward(call, way)
    found, again = backward(), backward()
    names = [f"d{name}" for name, y in call.x._asdict().items() if y is not None]
    errors = {name: _relative_error(*pair) for name, *pair in zip(names, found, wanted, strict=True)}
    faults = [f"{name} is not finite" for name, error in errors.items() if error is None]
    faults += [f"{name} is off by {error:.1e}" for name, error in errors.items() if error and error > tolerance]
    if not faults and not all(map(torch.equal, found, again)):
        faults.append("two runs differ")
    return {"fault": ", ".join(faults) or None, "errors": errors}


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
