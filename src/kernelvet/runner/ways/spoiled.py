"""Calling a model while spoiling what its own kernels write, to see whether the output depends on it.

A write that only copies, casts or fills is left as it is. A ReLU also writes nothing but its inputs and zeros, so such
a write is tried twice more, with every float tensor drawn from a few marked values that are then swapped for one
another. Only a copy follows the swap.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from kernelvet.construction import model_tensors
from kernelvet.runner.provenance import Key, Provenance, Write
from kernelvet.runner.waiting import finish_launches
from kernelvet.runner.ways.ordinary import Message, Outputs, Way

_SAMPLED, _AT_ONCE = 8, 16
# Each is exact in both 16-bit dtypes.
_MARKS = torch.tensor([(-1) ** (i % 3) * (129 + 2 * i) * 2.0 ** (i * 7 % 20 - 13) for i in range(61)])


def _held(value: torch.Tensor, tensors: list[torch.Tensor]) -> bool:
    """The newest are likeliest. A GPU is waited for once for several."""
    step = _AT_ONCE if value.is_cuda else 1
    groups = (tensors[max(0, end - step) : end] for end in range(len(tensors), 0, -step))
    return any(bool(torch.stack([(t.to(value.dtype) == value).any() for t in group]).any()) for group in groups)


class Spoiled(Way):
    """`spoiled earlier` spoils every call but the first and the last."""

    def run(self, build: Callable[[], Any]) -> Message:
        self.suspects: dict[Key, torch.Tensor] = {}
        self.spoiling, self.spoilt, self.copies = True, 0, 0
        if self.request["copies_count"]:
            return self._reply(self._calls(build, self._spoil))
        outputs = self._calls(build, self._spoil_unless_suspect)
        if self.suspects:
            movers = self._movers(build)
            self.spoilt, self.copies = 0, len(movers)
            outputs = self._calls(build, lambda write: None if write.key in movers else self._spoil(write))
        return self._reply(outputs)

    def _reply(self, calls: list[Outputs]) -> Message:
        self.suspects.clear()
        work = {"pytorch_work": self.tracker.work + self.tracker.integer_work, "pytorch_guards": self.tracker.guards}
        return {"calls": calls, "spoilt": self.spoilt, "copies": self.copies, **work}

    def _calls(
        self,
        build: Callable[[], Any],
        on_write: Callable[[Write], None],
        on_result: Callable[[torch.Tensor], None] = lambda flat: None,
    ) -> list[Outputs]:
        self.kernels.around = None
        model, calls, snapshots = build(), self.request["calls"], []
        given: dict[int, list[Any]] = {}
        self.watcher = self.tracker = Provenance(self.device, on_write, on_result)
        self.kernels.around = self.tracker.launching
        self.tracker.adopt([tensor for _, tensor, _ in model_tensors(model)])
        for number, (sample, seed, training) in enumerate(calls, start=1):
            self.spoiling = 1 < number < len(calls) or self.request["watch"] == "spoiled"
            if sample not in given or self.request["in_place"]:
                given[sample] = self.arguments(sample).values
                self.tracker.adopt(given[sample])
            self.begin(model, seed, training)
            with self.kernels.torch_compile.eagerly(), self.tracker:
                outputs = self.call(model, given[sample])
            self.tracker.look(outputs)
            finish_launches(self.device)
            snapshots.append(self.snapshot(outputs))
        self.tracker.known.clear()
        return snapshots

    def _spoil(self, write: Write) -> None:
        """Floats stay finite, or a multiple of zero would pass them on. Integers may be indices, and stay in range."""
        if not self.spoiling:
            return
        self.spoilt += 1
        values = write.values[write.changed]
        if values.is_floating_point():
            wide = values.float().nan_to_num(0.0, 0.0, 0.0)
            noise = torch.rand(len(values), generator=torch.Generator().manual_seed(0)).to(values.device) + 0.25
            other = -wide.roll(1) + noise * (wide.abs().mean() + 1)
            values = other.clamp(-6e4, 6e4).to(values.dtype)
        elif values.dtype == torch.bool:
            values = ~values
        elif not values.is_complex():
            wide = values.long()
            values = torch.where(wide != 0, wide // 2, wide.max().clamp(min=1)).to(values.dtype)
        write.values[write.changed] = values

    def _spoil_unless_suspect(self, write: Write) -> None:
        """A copy holds no values but those of other tensors, and a fill holds one value."""
        values = write.values[write.changed]
        sample = values[:: max(1, len(values) // 64)].double().unique()
        others = [copy for _, copy in self.tracker.known.values()]
        wanted = sample[:: max(1, len(sample) // _SAMPLED)].to(values.dtype)
        if len(sample) > 1 and not all(_held(value, others) for value in wanted):
            return self._spoil(write)
        self.suspects[write.key] = write.values.clone()
        return None

    def _movers(self, build: Callable[[], Any]) -> set[Key]:
        runs = []
        with contextlib.suppress(Exception):  # The candidate may refuse such values.
            for shift in (0, 1):
                runs.append(self._marked(build, shift))
        if len(runs) < 2:
            return set()
        movers = set()
        for key in self.suspects.keys() & runs[0].keys() & runs[1].keys():
            (first, changed, twin), (second, _, twin_again) = runs[0][key], runs[1][key]
            if not first.shape == second.shape == self.suspects[key].shape:
                continue
            filled = (first == second) & (first == self.suspects[key])
            marks = _MARKS.to(first.device).double()
            order = marks.argsort()
            which = order[torch.searchsorted(marks[order], first.double()).clamp(max=len(marks) - 1)]
            copied = (marks[which] == first.double()) & (marks.roll(-1)[which] == second.double())
            one_value = bool(filled[changed].all()) and len(first[changed].unique()) == 1 < int(changed.sum())
            if (twin and twin_again) or one_value or (first.is_floating_point() and bool(copied[changed].all())):
                movers.add(key)
        return movers

    def _marked(self, build: Callable[[], Any], shift: int) -> dict[Key, tuple[torch.Tensor, torch.Tensor, bool]]:
        """Each suspect's values, where it wrote them, and whether they are another tensor of integers over again."""
        generator, seen = torch.Generator().manual_seed(0), {}

        def mark(flat: torch.Tensor) -> None:
            if flat.is_floating_point():
                drawn = torch.randint(len(_MARKS), flat.shape, generator=generator)
                flat.copy_(_MARKS.roll(-shift)[drawn])

        def record(write: Write) -> None:
            values = write.values
            if write.key in self.suspects:
                others = [c for f, c in self.tracker.known.values() if f.data_ptr() != values.data_ptr()]
                alike = [other for other in others if other.shape == values.shape and not other.is_floating_point()]
                twin = any(torch.equal(other.to(values.dtype), values) for other in alike)
                seen[write.key] = values.clone(), write.changed, twin
            mark(values)

        self._calls(build, record, mark)
        return seen
