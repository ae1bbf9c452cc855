"""The gates, one file each. A file's docstring is its manual page."""

from __future__ import annotations

from collections.abc import Iterable

from kernelvet.errors import UsageError
from kernelvet.gates import (
    cmp01_values,
    cmp02_gradients,
    cmp03_shapes,
    cmp04_configuration,
    exc01_non_finite,
    exc02_subnormals,
    int01_own_kernel,
    int02_every_call,
    int03_tampering,
    mem01_inputs,
    mem02_bounds,
    mem03_unwritten,
    mem04_strides,
    mem05_large_indices,
    ord01_reductions,
    ord02_repeatability,
    ord03_cancellation,
    ord04_streams,
    prc01_precision,
    prc02_accumulation,
    res01_device,
    res02_hardware,
)
from kernelvet.gates.gate import Gate

GATES: dict[str, Gate] = {
    module.GATE.id: module.GATE
    for module in (
        cmp01_values,
        cmp02_gradients,
        cmp03_shapes,
        cmp04_configuration,
        ord01_reductions,
        ord02_repeatability,
        ord03_cancellation,
        ord04_streams,
        prc01_precision,
        prc02_accumulation,
        exc01_non_finite,
        exc02_subnormals,
        res01_device,
        res02_hardware,
        mem01_inputs,
        mem02_bounds,
        mem03_unwritten,
        mem04_strides,
        mem05_large_indices,
        int01_own_kernel,
        int02_every_call,
        int03_tampering,
    )
}


def select(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """The gates that ids such as `cmp-01`, or families such as `EXC`, stand for. None is all of them."""
    if names is None:
        return tuple(GATES)
    chosen: set[str] = set()
    for name in " ".join([names] if isinstance(names, str) else names).replace(",", " ").split():
        wanted = name.upper().replace("-", "").replace("_", "")
        matches = {gate for gate in GATES if wanted in (gate.replace("-", ""), gate.partition("-")[0])}
        if not matches:
            raise UsageError(f"there is no gate {name!r}; the gates are {', '.join(GATES)}")
        chosen |= matches
    if not chosen:
        raise UsageError(f"no gate was named; the gates are {', '.join(GATES)}")
    return tuple(gate for gate in GATES if gate in chosen)


def manual_page(gate: Gate, level: int = 1) -> str:
    return f"{'#' * level} {gate.id}: {gate.title}\n\n{gate.manual.strip()}\n"


def manual() -> str:
    """All the pages, as `docs/gates.md` holds them."""
    index = "".join(f"| {gate.id} | {gate.title} |\n" for gate in GATES.values())
    pages = "\n".join(manual_page(gate, level=2) for gate in GATES.values())
    return f"# The gates\n\n| Id | The kernel must... |\n|---|---|\n{index}\n{pages}"
