"""The size at which a task is tested. Fewer batch entries keep every sum's length, so the batch shrinks first."""

from __future__ import annotations

import copy
import math

from kernelvet.judge.reference import Reference
from kernelvet.probes.probe import Probe
from kernelvet.survey.result import Scope
from kernelvet.task.measure import Measure
from kernelvet.task.sizes import Dimension, Sizer
from kernelvet.task.task import OWN, Sizes, Task

_COSTLIEST = {"cpu": 2**31, "cuda": 2**35}  # in the units of `Measure.cost`
_LARGEST = {"cpu": 2**25, "cuda": 2**27}  # elements in one input, output or intermediate
_SLACK = 4  # times as much is paid to keep every dimension but the batch
_DEEP = 100  # operations


def affordable(measure: Measure | None, device: str, slack: int = 1) -> bool:
    if measure is None or not measure.outputs or measure.cost > slack * _COSTLIEST[device]:
        return False
    weight = max(map(math.prod, measure.weights), default=0)
    return measure.largest <= max(slack * _LARGEST[device], min(weight, _SLACK * _LARGEST[device]))


def batch_only(task: Task, own: Measure, device: str) -> Task:
    """Trying every size of a deep network takes minutes. Where two entries are affordable, only the batch varies."""
    if own.steps <= _DEEP or not own.inputs or not own.inputs[0]:
        return task
    narrowed = copy.copy(task)
    narrowed.knobs = {name: value for name, value in task.knobs.items() if value == own.inputs[0][0]}
    sizer = Sizer(narrowed)
    fewest = sizer.shrink(OWN, 0, [sizer.batch] if sizer.batch else [], 2)
    return narrowed if affordable(sizer.measure(fewest), device, _SLACK) else task


def scale(reference: Reference, full_size: bool) -> tuple[Scope, Sizes]:
    sizer, device = reference.sizer, reference.device

    def shrunk(sizes: Sizes, movable: list[Dimension]) -> Sizes:
        while not affordable(sizer.measure(sizes), device):
            if (smaller := sizer.shrink(sizes, sizer.cost(sizes) - 1, movable, 2)) == sizes:
                break
            sizes = smaller
        return sizes

    sizes = OWN if full_size else shrunk(OWN, [sizer.batch] if sizer.batch else [])
    if not full_size and not affordable(sizer.measure(sizes), device, _SLACK):
        sizes = shrunk(sizes, sizer.dimensions)
        sizes = sizes if affordable(sizer.measure(sizes), device) else reference.ladder[0]
    if sizes == OWN:
        return "own size", sizes
    fewer = sizer.batch and set(dict(sizes)) <= set(sizer.batch.names)
    return "batch sample" if fewer and reference.rows(Probe()) else "smaller task", sizes
