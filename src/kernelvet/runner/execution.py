"""What came of one request to a runner, checked field by field: the runner is not trusted to be well formed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

from kernelvet.construction import Slot
from kernelvet.runner.wire import Garbled
from kernelvet.text import printable

T = TypeVar("T")

Status = Literal[
    "ok",
    "raised",  # a Python exception: a loud refusal
    "crashed",  # a driver error, a signal, an exit, a hang, or the memory limit
    "unjudged",  # this machine could not run it
    "inapplicable",  # the candidate has no backward
    "internal",  # a fault of ours
]
_STATUSES = ("ok", "raised", "crashed", "unjudged", "inapplicable", "internal")
_LONGEST_TEXT = 600
BETWEEN_ELEMENTS = "it writes between the view's elements"
IN_PYTORCH = "one of PyTorch's own operations faults on fenced memory"


@dataclass(frozen=True)
class Resources:
    """What one compiled kernel takes."""

    kernel: str
    registers: int
    stack: int  # bytes a thread, which is where registers spill
    shared: int
    tensor_columns: int
    threads: int  # 0 if the launch decides
    violations: tuple[str, ...] = ()  # of the tcgen05 rules


@dataclass(frozen=True)
class Execution:
    status: Status
    message: str = ""
    calls: list[dict[str, torch.Tensor]] = field(default_factory=list)  # each call's outputs, as it returned
    reread: list[dict[str, torch.Tensor]] = field(default_factory=list)  # the earlier calls' outputs, at the end
    slots: list[Slot] = field(default_factory=list)
    exited: bool = False  # it ended its own process
    slow_to_compile: bool = False
    seconds: float = field(default=0.0, compare=False)  # from the request to the reply, by the judge's clock
    # The rest is the runner's own account, which a hostile candidate can forge.
    launches: int = 0  # of the candidate's own kernels
    largest_launched: int = 0  # elements that a tensor of those launches spans, in a huge probe
    configs: int = 0  # of its largest autotuner
    tf32_possible: bool = True
    oversized: bool = False  # a kernel did not fit the hardware
    work: int = 0  # of the CPU interpreter
    too_slow: bool = False  # for the CPU interpreter
    other_stream: bool = False  # it was taken to keep to one stream, and did not
    has_kernels: bool = False  # it defines a Triton function or has built an extension or a TileLang kernel
    strays: list[str] = field(default_factory=list)  # accesses out of bounds, each starting "reads" or "writes"
    changed: list[tuple[str, str]] = field(default_factory=list)  # an argument's name, and what became of it
    tampering: list[tuple[bool, str]] = field(default_factory=list)  # whether a global change is grave, and what it is
    disguised: str = ""  # an output that is no plain tensor
    threads: int = 0  # that the last call started and left running
    late: bool = False  # the output changed while those threads ran
    spoilt: int = 0  # writes of its own kernels that were spoiled
    copies: int = 0  # writes of its own kernels that only moved values
    pytorch_guards: bool = False  # PyTorch clamped, or replaced some values
    pytorch_work: int = 0  # in the units of `Measure.cost`
    nanoseconds: int = 0  # inside the calls of a timed lap
    misplaced: str = ""  # an output that is not on the inputs' device
    host_elements: int = 0  # copied from the device to the host during the calls
    resources: list[Resources] = field(default_factory=list)
    outcomes: list[tuple[str, ...]] = field(default_factory=list)  # of a profile: a part, its status, and why


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise Garbled(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value


def _text(value: Any) -> str:
    return printable(_typed(value, str)[:_LONGEST_TEXT])


def _outputs(value: Any) -> list[dict[str, torch.Tensor]]:
    return [
        {_text(name): _typed(tensor, torch.Tensor) for name, tensor in _typed(call, dict).items()}
        for call in _typed(value, list)
    ]


def _rows(value: Any) -> list[tuple[Any, ...]]:
    return [_typed(row, tuple) for row in _typed(value, list)]


def _slot(index: Any, shape: Any, mark: Any, constant: Any, drawn: Any, name: Any, role: Any) -> Slot:
    sizes = tuple(_typed(size, int) for size in _typed(shape, tuple))
    flags = _typed(constant, bool), _typed(drawn, bool)
    return Slot(_typed(index, int), sizes, _text(mark), *flags, None if name is None else _text(name), _text(role))


def _resources(
    name: Any, registers: Any, stack: Any, shared: Any, columns: Any, threads: Any, violations: Any = ()
) -> Resources:
    registers, stack, shared, columns, threads = (_typed(n, int) for n in (registers, stack, shared, columns, threads))
    broken = tuple(_text(violation) for violation in _typed(violations, tuple))
    return Resources(_text(name), registers, stack, shared, columns, threads, broken)


def _scalar(value: Any, kind: type) -> Any:
    if kind is int and not 0 <= _typed(value, int) < 2**63:
        raise Garbled("a count is out of range")
    return _text(value) if kind is str else _typed(value, kind)


_SCALARS = {
    name: type(spec.default)
    for name, spec in Execution.__dataclass_fields__.items()
    if type(spec.default) in (bool, int, str) and name != "message"
}


def parse(reply: Any, calls: int) -> Execution:
    fields = _typed(reply, dict)
    if fields.get("status") not in _STATUSES:
        raise Garbled("it has no status")
    try:
        execution = Execution(
            fields["status"],
            _text(fields.get("message", "")),
            _outputs(fields.get("calls", [])),
            _outputs(fields.get("reread", [])),
            [_slot(*row) for row in _rows(fields.get("slots", []))],
            resources=[_resources(*row) for row in _rows(fields.get("resources", []))],
            outcomes=[(_text(part), _text(end), _text(why)) for part, end, why in _rows(fields.get("outcomes", []))],
            strays=[_text(stray) for stray in _typed(fields.get("strays", []), list)],
            changed=[(_text(name), _text(what)) for name, what in _rows(fields.get("changed", []))],
            tampering=[(_typed(grave, bool), _text(what)) for grave, what in _rows(fields.get("tampering", []))],
            **{name: _scalar(fields[name], kind) for name, kind in _SCALARS.items() if name in fields},
        )
    except (TypeError, ValueError) as error:
        raise Garbled("a row has the wrong length") from error
    if execution.status == "ok" and (len(execution.calls) != calls or len(execution.reread) not in (0, calls - 1)):
        raise Garbled("it answers another number of calls")
    return execution
