"""Everything that depends only on the task and the seed. Checks of one task share it."""

from __future__ import annotations

import contextlib
import math
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from kernelvet import calling, construction
from kernelvet.construction import Slot
from kernelvet.errors import UnusableReference, UsageError, one_line
from kernelvet.judge.memo import BUDGET, Shelf, remembered
from kernelvet.judge.process_state import full_precision
from kernelvet.judge.spread import excused
from kernelvet.oracle.compare import has_power
from kernelvet.oracle.expectation import Expectation, Outputs
from kernelvet.oracle.noise import Model
from kernelvet.oracle.trace import Trace, record
from kernelvet.probes import blends
from kernelvet.probes.inputs import Inputs, derive
from kernelvet.probes.probe import Call, Probe
from kernelvet.probes.values import SIGNED, scaled
from kernelvet.runner.execution import Execution
from kernelvet.runner.memory import MemoryWatcher, WorkMeter
from kernelvet.task import weights
from kernelvet.task.sizes import Sizer
from kernelvet.task.task import OWN, Sizes, Task, cuda_as
from kernelvet.tensors import (
    Watcher,
    call_like_a_gpu,
    differing,
    map_tensors,
    named_inputs,
    return_device_memory,
    same_bits,
    seed_all,
    tensors_in,
)

# Costs, in the units of `Measure.cost`.
SMALL = 2**18  # what most probes may cost
_WORTH_A_GPU = 2**22
_WHOLE = {"cpu": 2**22, "cuda": 2**26}  # above this, the oracle takes a sample of the batch if it can
_COSTLIEST_AT_FULL_SIZE = 2**28  # Hundreds of probes then run at that size, some on one core.
_BACKWARD_OVER_FORWARD = 128


@dataclass(frozen=True)
class Prepared:
    """A probe's inputs, and what the reference makes of them."""

    inputs: dict[tuple[Sizes, int], list[Any]]  # by sizes and sample
    rows: tuple[int, list[int]] | None  # the batch size, and the rows that the expectation covers
    expectation: Expectation  # for the last call
    nan_input: bool
    power: dict[Model, bool] = field(default_factory=dict)


class _ShapeWatcher(Watcher):
    fixed = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.fixed &= {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(func.tags)
        return call_like_a_gpu(func, args, kwargs or {})


class Reference:
    def __init__(self, task: Task, seed: int, device: str) -> None:
        self.task, self.seed, self.device = task, seed, device
        self.sizer = Sizer(task)
        self.small = max(SMALL, self.sizer.own.cost) if task.contract.full_size else SMALL
        if self.small > _COSTLIEST_AT_FULL_SIZE:
            times = self.small / _COSTLIEST_AT_FULL_SIZE
            raise UsageError(f"{task.name} is {times:,.1f} times too large for the contract's full_size; shrink it")
        self.ladder = self.sizer.ladder(self.small)
        self.construction_seed = derive(seed, "construction")
        self._slots: dict[Sizes, list[Slot]] = {}
        self._shelf = Shelf()
        self.controls: dict[
            Probe, Execution
        ] = {}  # what the reference itself did in a runner, where that is costly to learn
        while True:
            try:
                self.inputs = Inputs(task, seed, self.ladder[0])
                self.random = self.draws_numbers(self.ladder[0], None)
                self.random_in_eval = self.random and self.draws_numbers(self.ladder[0], False)
                break
            except (Exception, SystemExit) as error:
                # Sizes that were only measured, without values, may still be refused.
                if self.ladder.pop(0) == OWN:
                    cause = one_line(error)
                    raise UnusableReference(f"the reference {task.name} fails on its own inputs: {cause}") from None
        if not self.sizer.own.outputs and not self.run(Probe(self.ladder[0]), "cpu")[-1]:
            raise UnusableReference(f"the reference {task.name} returns no tensor")

    @remembered
    def draws_numbers(self, sizes: Sizes, training: bool | None) -> bool:
        probe = Probe(sizes, training=training)
        first, second = (self.run(probe, "cpu", calls=(Call(sizes, roll=roll),))[-1] for roll in (0, 1))
        return not same_bits(first, second)

    # The model

    def init_args(self, sizes: Sizes) -> tuple[list[Any], dict[str, Any]]:
        seed_all(derive(self.seed, "arguments"), "cpu")
        with cuda_as("cpu"):
            return self.task.variant(sizes).init_args()

    def construction(self, sizes: Sizes) -> dict[str, Any]:
        """What a runner needs to build its model."""
        arguments = self._shelf.get(("arguments", sizes), lambda: self.init_args(sizes), _elements)
        return {"init": arguments, "seed": self.construction_seed}

    @contextlib.contextmanager
    def _builder(self, sizes: Sizes) -> Iterator[Callable[[], Any]]:
        args, kwargs = self.init_args(sizes)
        build = self.task.variant(sizes).build
        seed_all(self.construction_seed, self.device)
        with cuda_as(self.device):
            yield lambda: build(*args, **kwargs)

    def slots(self, sizes: Sizes) -> list[Slot]:
        if sizes not in self._slots:
            with self._builder(sizes) as build:
                self._slots[sizes] = construction.describe(build)[1]
        return self._slots[sizes]

    def weights(self, sizes: Sizes, changed: frozenset[str], scale: float = 1.0) -> dict[str, torch.Tensor]:
        """The model's tensors as constructed, with other values for those in `changed`. Not to be written to."""
        key = ("weights", sizes, changed, scale)
        return self._shelf.get(key, lambda: self._weights(sizes, changed, scale), _elements)

    def _weights(self, sizes: Sizes, changed: frozenset[str], scale: float) -> dict[str, torch.Tensor]:
        with self._builder(sizes) as build:
            values = {name: tensor.detach().cpu() for name, tensor, _ in construction.model_tensors(build())}
        for name in changed:
            generator = torch.Generator().manual_seed(derive(self.seed, "weights", name))
            values[name] = weights.trained(name, values[name], generator) * scale
        return values

    def trainable(self, sizes: Sizes) -> frozenset[str]:
        return frozenset(slot.name for slot in self.slots(sizes) if slot.name and weights.is_trainable(slot))

    def _model(self, probe: Probe, changed: frozenset[str], device: str) -> Any:
        sizes, overrides = probe.calls[0].sizes, {}
        if changed:
            values = self.weights(sizes, changed, probe.weight_scale)
            overrides = {slot.index: values[slot.name] for slot in self.slots(sizes) if slot.name in changed}
        with self._builder(sizes) as build:
            model = construction.construct(build, overrides)
        return construction.place(model, device, self.cast(probe), probe.training)

    def cast(self, probe: Probe) -> tuple[torch.dtype, torch.dtype] | None:
        return None if probe.dtype is None else (self.inputs.dtype, probe.dtype)

    def call_seed(self, call: Call) -> int:
        return derive(self.seed, "call", call.roll)

    def gradient_request(self, count: int, names: Mapping[str, str], own_only: bool) -> dict[str, Any]:
        """The arguments of `calling.backward` for a call with `count` inputs."""
        seed = derive(self.seed, "upstream")
        return {"names": self.names(count), "weights": dict(names), "seed": seed, "own_only": own_only}

    def names(self, count: int) -> list[str]:
        """Of a call's arguments."""
        return [self.task.argument_name(index) for index in range(count)]

    def named(self, arguments: Sequence[Any]) -> dict[str, torch.Tensor]:
        return named_inputs(arguments, self.names(len(arguments)))

    # Running it

    def make_inputs(self, probe: Probe, calls: tuple[Call, ...] = ()) -> dict[tuple[Sizes, int], list[Any]]:
        """They are kept, and so are not to be written to."""
        layout = (probe.layout, probe.laid) if probe.layout and probe.layout.repeats else None
        kind = ("inputs", probe.values, probe.target, probe.dtype, layout)
        distinct = {(call.sizes, call.sample): call for call in calls or probe.calls}
        return {
            key: self._shelf.get((*kind, key), partial(self._make, probe, call), _elements)
            for key, call in distinct.items()
        }

    def _make(self, probe: Probe, call: Call) -> list[Any]:
        if call.sample not in blends.SAMPLES:
            return self.inputs.make(probe, call)
        first, second = self.make_inputs(probe, tuple(replace(call, sample=end) for end in blends.ENDS)).values()
        return blends.blended(first, second, call.sample, self.device)

    def _runner(
        self,
        probe: Probe,
        device: str,
        inputs: Mapping[tuple[Sizes, int], list[Any]],
        changed: frozenset[str] = frozenset(),
        differentiated: frozenset[str] = frozenset(),
        calls: tuple[Call, ...] = (),
    ) -> Callable[[], list[Outputs]]:
        """Set a run up, so that only the calls themselves are watched."""
        model = self._model(probe, changed, device)
        calls = calls or probe.calls
        copies = [map_tensors(lambda t: t.to(device, copy=True), inputs[call.sizes, call.sample]) for call in calls]

        def run() -> list[Outputs]:
            results = []
            with full_precision(), cuda_as(device):
                for call, arguments in zip(calls, copies):
                    if call.training is not None and isinstance(model, torch.nn.Module):
                        model.train(call.training)
                    seed_all(self.call_seed(call), device)
                    if probe.gradients:
                        request = self.gradient_request(len(arguments), {n: n for n in sorted(differentiated)}, False)
                        outputs = calling.backward(model, arguments, **request)
                    else:
                        outputs = calling.forward(model, arguments)
                        outputs |= calling.afterwards(arguments, self.names(len(arguments)), probe.afterwards)
                    results.append(outputs if len(calls) == 1 else map_tensors(torch.Tensor.clone, outputs))
            return results

        return run

    def run(
        self,
        probe: Probe,
        device: str,
        inputs: Mapping[tuple[Sizes, int], list[Any]] | None = None,
        watcher: Watcher | None = None,
        **options: Any,
    ) -> list[Outputs]:
        """Each call's outputs, as the reference computes them in its own dtype."""
        run = self._runner(probe, device, inputs or self.make_inputs(probe, options.get("calls", ())), **options)
        with watcher or MemoryWatcher(fill=False):
            return run()

    @cached_property
    def training(self) -> bool | None:
        """The mode that the model is built in; None if it has none."""
        return getattr(self._model(Probe(self.ladder[0]), frozenset(), "cpu"), "training", None)

    @cached_property
    def learns_in_calls(self) -> bool:
        """Whether it has buffers, and no layer that its constructor froze, which `train()` would undo."""
        model = self._model(Probe(self.ladder[0]), frozenset(), "cpu")
        if not isinstance(model, torch.nn.Module):
            return False
        return next(model.buffers(), None) is not None and len({part.training for part in model.modules()}) == 1

    @cached_property
    def fixed_shapes(self) -> bool:
        """Whether no value can decide a shape, as one does in a selection."""
        self.run(Probe(self.ladder[0]), "cpu", watcher=(watcher := _ShapeWatcher()))
        return watcher.fixed

    @remembered
    def stateful(self, probe: Probe, samples: tuple[int, ...] = ()) -> bool:
        """Whether the last of these calls depends on those before it. By default, a few small ones are tried."""
        plain = probe if samples else Probe(self.ladder[0], training=probe.training)
        calls = tuple(Call(plain.sizes, sample) for sample in samples or (0, 1, 0))
        changed = self.trainable(plain.sizes) if plain.weights else frozenset[str]()
        alone, after = (self.run(plain, "cpu", calls=some, changed=changed)[-1] for some in (calls[-1:], calls))
        return not same_bits(alone, after)

    @remembered
    def overwritten(self, probe: Probe) -> set[str]:
        """The names of the input tensors that the reference writes to."""
        small = Probe(self.ladder[0] if self.sizer.cost(probe.sizes) > _WORTH_A_GPU else probe.sizes)
        small = replace(small, dtype=probe.dtype, training=probe.training)
        arguments = self.inputs.make(small, Call(small.sizes))
        named = {name: (tensor, tensor._version, tensor.clone()) for name, tensor in self.named(arguments).items()}
        with cuda_as("cpu"):
            calling.forward(self._model(small, frozenset(), "cpu"), arguments)
        return {name for name, (now, version, then) in named.items() if now._version != version or differing(now, then)}

    @remembered
    def arithmetic(self, probe: Probe) -> tuple[int, bool]:
        """Its work, as the runner counts PyTorch's share of the candidate's; and whether it clamps or masks.

        Work on integers is only indexing, unless the result is made of them.
        """
        plain, meter = Probe(probe.sizes, training=probe.training), WorkMeter(fill=False)
        outputs = self.run(plain, self.device, watcher=meter)[-1]
        floats = any(tensor.is_floating_point() for tensor in outputs.values())
        return meter.work + (0 if floats else meter.integer_work), meter.guards

    def _oracle_device(self, probe: Probe) -> str:
        """Small probes are quicker on the CPU, and there a bad index raises where it would poison CUDA."""
        if self.device == "cpu" or (probe.values and probe.values.integer):
            return "cpu"
        random_here = self.random and (probe.training is None or self.random_in_eval)
        return "cuda" if random_here or self.sizer.cost(probe.sizes) > _WORTH_A_GPU else "cpu"

    def prepare(self, probe: Probe, changed: frozenset[str], differentiated: frozenset[str] = frozenset()) -> Prepared:
        """Raises what the reference raises on this probe."""
        key = (probe.question, changed, differentiated)
        return self._shelf.get(key, lambda: self._prepare(*key), _prepared_elements)

    def _prepare(self, probe: Probe, changed: frozenset[str], differentiated: frozenset[str]) -> Prepared:
        return_device_memory()
        if probe.values and self._oracle_device(probe) == "cuda":
            # Values that the reference refuses raise on a CPU. On a GPU they would assert, and poison the context.
            self.run(Probe(self.ladder[0], probe.values, probe.target, training=probe.training), "cpu")
        inputs = self.make_inputs(probe)
        rows = self.rows(probe)
        sampled = {key: self._take(arguments, rows) for key, arguments in inputs.items()}
        options: dict[str, Any] = {"changed": changed, "differentiated": differentiated}
        # Sizes are chosen by the forward's cost, and a backward may be quadratic in them.
        budget = _BACKWARD_OVER_FORWARD * max(SMALL, self.sizer.cost(probe.sizes)) if probe.gradients else math.inf

        def recorded(device: str) -> Trace:
            run = self._runner(probe, device, sampled, **options)
            return record(lambda: run()[-1], budget)

        trace = recorded(device := self._oracle_device(probe))
        if trace.drew and device != self.device:  # A GPU draws other numbers, which would pass for its own error.
            trace = recorded(self.device)

        def rerun(jitter: bool) -> Outputs:
            given = map_tensors(_jittered, sampled) if jitter else sampled
            return self.run(probe, self.device, given, **options)[-1]

        patterned = probe.values is not None and not probe.values.ordinary
        last = tensors_in(inputs[probe.sizes, probe.sample])
        nan_input = bool(probe.values and not probe.values.finite) and any(bool((t != t).any()) for t in last)
        spread: Outputs = {}
        if methods := self.task.contract.spread:
            given = self.named(sampled[probe.sizes, probe.sample])
            spread = excused(self._model(probe, changed, "cpu"), methods, given, trace.native)
        return Prepared(inputs, rows, Expectation(trace, patterned, rerun, spread), nan_input)

    def release(self, everything: bool = False) -> None:
        """Let go of the large probes, and of the oldest small ones."""
        if everything:
            self._shelf.clear()
        self._shelf.trim()
        return_device_memory()

    # Sampling the batch

    def rows(self, probe: Probe) -> tuple[int, list[int]] | None:
        """For a costly probe whose batch entries are independent: the first, the last and some in between."""
        batch, cost = self.sizer.batch, self.sizer.cost(probe.sizes)
        if cost <= _WHOLE[self.device] or batch is None or probe.gradients or not self.batched:
            return None
        total = batch.of(probe.sizes)
        count = max(3, math.floor(total * _WHOLE[self.device] / cost / 4))
        if count >= total or any(batch.of(call.sizes) != total for call in probe.calls):
            return None
        between = random.Random(derive(self.seed, "rows")).sample(range(1, total - 1), count - 2)
        return total, sorted({0, *between, total - 1})

    def _take(self, arguments: list[Any], rows: tuple[int, list[int]] | None) -> list[Any]:
        if rows is None:
            return arguments
        batched = iter(self.batched)
        return list(map_tensors(lambda tensor: tensor[rows[1]] if next(batched) else tensor, arguments))

    @cached_property
    def batched(self) -> list[bool]:
        """Which input tensors have a batch axis; empty unless the reference treats each entry on its own."""
        batch = self.sizer.batch
        if batch is None or self.random:
            return []
        sizes, other = (self.sizer.change(self.ladder[0], batch.at(count)) for count in (7, 5))
        if sizes is None or other is None:
            return []
        whole, fewer = self.sizer.measure(sizes), self.sizer.measure(other)
        assert whole is not None and fewer is not None
        pairs = list(zip(whole.inputs + whole.outputs, fewer.inputs + fewer.outputs))
        if any(a[1:] != b[1:] or (a != b and a[0] != 7) for a, b in pairs) or whole.weights != fewer.weights:
            return []
        batched = [a != b for a, b in zip(whole.inputs, fewer.inputs)]
        probe, rows, flags = Probe(sizes, weights=True), [6, 1, 4], iter(batched)
        inputs = self.make_inputs(probe)
        part = {(sizes, 0): map_tensors(lambda tensor: tensor[rows] if next(flags) else tensor, inputs[sizes, 0])}
        try:
            full, partial = (self.run(probe, "cpu", i, changed=self.trainable(sizes))[-1] for i in (inputs, part))
            for name, tensor in full.items():
                scale = 100 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
                limit = min(scale, 0.02) * tensor.double().abs().max().item()
                torch.testing.assert_close(partial[name], tensor[rows], atol=limit, rtol=0)
        except Exception:
            return []
        return batched

    # What a probe can tell

    def power(self, probe: Probe, prepared: Prepared, changed: frozenset[str], model: Model) -> bool:
        """Whether passing the probe means anything."""
        other = replace(probe.plain.question, sample=probe.sample + 1)

        def others() -> Outputs:
            given = {k: self._take(arguments, prepared.rows) for k, arguments in self.make_inputs(other).items()}
            return self.run(other, self._oracle_device(other), given, changed=changed)[-1]

        if model not in prepared.power:
            varies = self.inputs.random and not probe.gradients
            outputs = self._shelf.get(("outputs", other, changed), others, _elements) if varies else None
            prepared.power[model] = has_power(prepared.expectation, model, outputs, nan_input=prepared.nan_input)
        return prepared.power[model]

    @remembered
    def informative(self, sizes: Sizes) -> bool:
        """Whether any ordinary probe at these sizes can tell a right output from a wrong one."""
        training = False if self.random and not self.random_in_eval else None
        for changed in dict.fromkeys((frozenset[str](), self.trainable(sizes))):
            for values in (None, SIGNED, scaled(30), scaled(1 / 30)):
                probe = Probe(sizes, values, weights=bool(changed), training=training)
                with contextlib.suppress(ValueError, RuntimeError, AssertionError):
                    if self.power(probe, self.prepare(probe, changed), changed, Model()):
                        return True
        return False


def _elements(value: Any) -> tuple[int, int]:
    """Plain tensors take a quarter of the room of the oracle's."""
    tensors = tensors_in(value)
    return sum(t.numel() for t in tensors if t.is_cpu) // 4, sum(t.numel() for t in tensors if not t.is_cpu) // 4


def _prepared_elements(prepared: Prepared) -> tuple[int, int]:
    storages = prepared.expectation.trace.storages
    on_host = sum(storage.size for storage in storages if storage.device.type == "cpu")
    return on_host + _elements(prepared.inputs)[0], prepared.expectation.size - on_host


def _jittered(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    signs = torch.randint(2, tensor.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (tensor.double() * (1 + signs.double() * 2 * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)


_recent: OrderedDict[tuple[str, int, str], Reference] = OrderedDict()


def reference_for(task: Task, seed: int, device: str) -> Reference:
    if task.key is None:
        return Reference(task, seed, device)
    key = (task.key, seed, device)
    _recent[key] = _recent.pop(key) if key in _recent else Reference(task, seed, device)
    while len(_recent) > BUDGET.tasks:
        _recent.popitem(last=False)
    return _recent[key]
