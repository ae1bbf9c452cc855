"""Running probes: the reference's expectation, the candidate's execution, and their comparison."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from kernelvet.construction import Slot
from kernelvet.errors import UsageError, one_line
from kernelvet.judge import huge
from kernelvet.judge.options import Options
from kernelvet.judge.plan import Plan, plan_for
from kernelvet.judge.reference import SMALL, Prepared, Reference
from kernelvet.judge.runners import Runners
from kernelvet.judge.trial import Trial
from kernelvet.judge.words import describe
from kernelvet.oracle.compare import Comparison, judge
from kernelvet.oracle.expectation import Outputs
from kernelvet.oracle.noise import Model
from kernelvet.oracle.trace import TooCostly
from kernelvet.probes.probe import FENCED, PAST_INT32, SPOILING, TIMED, Call, Probe
from kernelvet.report import phrases
from kernelvet.report.model import Finding
from kernelvet.runner import endings
from kernelvet.runner.execution import Execution
from kernelvet.runner.process import Limits, Runner
from kernelvet.runner.sanitizer import sanitizer_path
from kernelvet.task import weights
from kernelvet.task.task import ARGUMENT, OWN, Sizes
from kernelvet.tensors import FILLER, OTHER_FILLER, return_device_memory, tensors_in

# Work that the CPU interpreter may do for one probe, in its own units of about a nanosecond.
_WORK = 2 * 10**9
OWN_WORK = 4 * 10**9
# Seconds of compiling: building the candidate may be slow, but a side probe is not worth a long wait.
_BUILD_SECONDS = 600.0
_BACKWARD_COMPILE_SECONDS = 60.0  # where nobody asked for one
_SIDE_COMPILE_SECONDS = 20.0
_SECONDS_AFTER_A_HANG = 10.0
_MOST_HANGS = 3


class _Stop(Exception):
    """The probe ends before the candidate is called."""

    def __init__(self, execution: Execution) -> None:
        self.execution = execution


class Lab:
    """Gates ask it for trials. Each probe runs once, however many gates ask."""

    def __init__(self, reference: Reference, runners: Runners, runner: Runner, options: Options) -> None:
        """`runner` is the candidate's, or the control's."""
        self.reference, self.runners, self.runner, self.options = reference, runners, runner, options
        self.sizer, self.prebuilt = reference.sizer, runner.prebuilt
        self.base = Probe(reference.ladder[0])  # the plain probe that most others vary
        self.model = Model()  # widened once the candidate is known to use TF32 or to round, so that it is said once
        self.matching = weights.Matching()
        self.matching_proven = False
        self.own_randomness = False  # the candidate draws other random numbers than the reference
        self.own_skipped: str | None = None  # why the task's own shape is not run
        self.rungs: list[Probe] = []  # the stand-ins for the task's shape that were tried
        self.trials: dict[Probe, Trial] = {}
        self.evidence: dict[Finding, Trial] = {}  # the trial behind each failure that has one
        self.unfollowed: set[str] = set()
        self.faults: list[str] = []  # of ours
        self.doubt: str | None = None  # why no pass can be given, where a gate found a reason
        self.gate: str | None = None  # that is asking
        self.origin: dict[Probe, str | None] = {}  # the gate that first asked for each probe
        self.tampering: dict[tuple[bool, str], None] = {}  # seen after any request, with a trial or not
        self.demanded: set[Probe] = set()  # by the contract, so that a refusal is a failure
        self.patient = False  # every probe may compile for as long as the first
        self._control: Lab | None = None
        self._is_control = runner is not runners.usual
        self._spoiled = False
        self._first_backward: Execution | None = None
        self.progress: Callable[[str], None] = lambda text: None
        self._way = 0
        self._slots: dict[Sizes, Execution] = {}
        self._side_seconds = max(_SIDE_COMPILE_SECONDS, options.timeout / 3)
        self.deadline = time.monotonic() + options.time_limit

    def limits(self, compiling: float = _BUILD_SECONDS, payload: int = 0) -> Limits:
        seconds = min(self.options.timeout, _SECONDS_AFTER_A_HANG) if self.runner.hangs else self.options.timeout
        left = max(_SIDE_COMPILE_SECONDS, self.deadline - time.monotonic())
        return Limits(seconds, min(compiling, left), int(self.options.memory_limit * 2**30), payload)

    def _ask(self, request: dict[str, Any], compiling: float = _BUILD_SECONDS, payload: int = 0) -> Execution:
        return_device_memory()
        self.deadline += self.runners.turns.give_way()
        loading = replace(self.limits(), seconds=self.options.timeout)
        execution = self.runner.ask(request, self.limits(compiling, payload), loading)
        self.tampering |= dict.fromkeys(execution.tampering)
        if execution.status == "internal":
            self.faults.append(execution.message)
        return execution

    def slots(self, sizes: Sizes) -> list[Slot] | None:
        """None if the candidate cannot be constructed at these sizes."""
        if sizes not in self._slots:
            self._slots[sizes] = self._ask({"do": "describe", **self.reference.construction(sizes)})
        return self._slots[sizes].slots if self._slots[sizes].status == "ok" else None

    def run(self, probe: Probe) -> Trial:
        if self.own_randomness and probe.training is None:
            probe = replace(probe, training=False)
        if probe not in self.trials:
            self.origin[probe] = self.gate
            self.trials[probe] = self._limited(probe) or self._with_randomness(self._with_weights(probe))
        return self.trials[probe]

    def observe(self, probe: Probe, calls: tuple[Call, ...] = ()) -> Execution:
        """Run the candidate on a probe that the reference is known to take, and leave the judging to the caller."""
        if limited := self._limited(probe):
            return Execution("unjudged", limited.reason)
        self._spoiled |= probe.watch in SPOILING
        try:
            return self.execute(
                probe, self.reference.make_inputs(probe, calls), None, self.reference.rows(probe), calls
            )
        except _Stop as stop:
            return stop.execution

    def exercised(self, trial: Trial) -> bool:
        """False if the candidate, whose launches show on other probes, left this one to PyTorch."""
        if self.options.allow_torch or trial.execution.launches or trial.probe.watch in TIMED:
            return True
        return not any(other.execution.launches for other in self.trials.values())

    def writes_inputs(self, probe: Probe) -> bool:
        return bool(self.reference.overwritten(probe)) or any(t.execution.changed for t in self.trials.values())

    def refresh(self) -> bool:
        """Replace a runner whose state may have been spoiled. False if there was no need."""
        spoiled, self._spoiled = self._spoiled, False
        if spoiled:
            self.runner.load(self.limits())
        return spoiled

    def aside(self, work: Callable[[], None]) -> None:
        """Let other work use the runner, on its own time and with its own hangs."""
        started, hangs = time.monotonic(), self.runner.hangs
        work()
        self.deadline, self.runner.hangs = self.deadline + time.monotonic() - started, hangs

    def recover(self) -> None:
        """Replace the runner only if spoiling has harmed what the candidate keeps."""
        if self._spoiled and self.runner.running and self.run(self.base).explained:
            again = self._trial(self.run(self.base).probe, self.plan(self.base))
            if not again.explained:
                self.refresh()

    def control(self, probe: Probe) -> Trial:
        """The probe with the reference in the candidate's place, for faults that may be PyTorch's or the task's."""
        lab = self.control_lab()
        return lab.run(probe) if lab else Trial(probe, "skipped", "the reference cannot be sent to a runner")

    def control_lab(self) -> Lab | None:
        if self._control is None and not self._is_control and (control := self.runners.control()):
            self._control = Lab(self.reference, self.runners, control, self.options)
            self._control.base, self._control.model, self._control.matching_proven = self.base, self.model, True
        return self._control

    @contextlib.contextmanager
    def sanitized(self) -> Iterator[str | None]:
        """Probes run under compute-sanitizer meanwhile. Yields why they cannot, if so."""
        if self.options.device != "cuda" or not sanitizer_path():
            yield "it needs a GPU" if self.options.device != "cuda" else "compute-sanitizer is not installed"
            return
        with self.using(self.runners.sanitized()):
            loaded = self.runner.load(self.limits())
            yield None if loaded.status == "ok" else f"the candidate does not load under it: {loaded.message}"

    @contextlib.contextmanager
    def using(self, runner: Runner) -> Iterator[None]:
        """Probes run there meanwhile, and it is then closed."""
        usual, self.runner = self.runner, runner
        try:
            yield
        finally:
            runner.close()
            self.runner = usual

    def _limited(self, probe: Probe) -> Trial | None:
        if probe.sizes == OWN and self.own_skipped:
            return Trial(probe, "skipped", self.own_skipped)
        if time.monotonic() > self.deadline:
            return Trial(
                probe, "skipped", f"the time limit of {self.options.time_limit:g} s was reached", doubtful=True
            )
        if self.runner.hangs >= _MOST_HANGS:
            return Trial(probe, "skipped", f"{_MOST_HANGS} probes had already hung or run out of memory", doubtful=True)
        return None

    def _with_randomness(self, trial: Trial) -> Trial:
        """Other random numbers are no fault. Eval mode has none, so the candidate is judged there."""
        reference = self.reference
        if trial.status != "judged" or trial.right or not (reference.random or self._made_random(trial.probe)):
            return trial
        if reference.random_in_eval or not reference.random:
            plain = self.trials.get(trial.probe.plain)
            same_numbers = plain is not None and plain.explained and plain.power
            misshapen = (mismatch := trial.comparison.mismatch) and mismatch.kind == "structure"
            if same_numbers or misshapen or (trial.explained and reference.random):
                return trial
            return replace(trial, status="skipped", reason=phrases.OTHER_NUMBERS)
        if trial.probe.training is not None:
            return trial
        in_eval = self.run(replace(trial.probe, training=False))
        if trial.explained and not in_eval.right:  # Else other numbers only happened to land as near as rounding would.
            return trial
        self.own_randomness |= in_eval.explained
        return in_eval

    def _made_random(self, probe: Probe) -> bool:
        """By another mode or argument, as a dropout rate that the task leaves at 0."""
        changed = probe.training is not None or any(knob.startswith(ARGUMENT) for knob, _ in probe.sizes)
        return changed and self.reference.draws_numbers(probe.sizes, probe.training)

    def _with_weights(self, probe: Probe) -> Trial:
        """A guess at which weight is which may pass a probe, but never fails one."""
        try:
            plan = self.plan(probe)
            if probe.weights and not plan.changed:
                reason = "none of the reference's weights could be found in the candidate"
                return Trial(probe, "skipped" if self.reference.trainable(probe.sizes) else "invalid", reason)
            trial = self._trial(probe, plan)
            if trial.status != "judged" or self._bears_out_the_weights(trial):
                return trial
            for way in range(plan.other_ways + 1):
                if way != self._way and (other := self._trial(probe, self._weights(probe, way))).explained:
                    self._way = way
                    return other
            proven = any(t.probe.weights and t.explained and t.power for t in self.trials.values())
            if (plan.certain or proven) and self._holds_same_weights(probe.calls[0].sizes):
                return trial
            if self._wrong_under_any_weights(trial, plan):
                return trial
            return replace(trial, status="skipped", reason="the two models' weights could not be matched")
        except _Stop as stop:
            return self.unanswered(probe, stop.execution, self.describe(probe, None))

    def _bears_out_the_weights(self, trial: Trial) -> bool:
        """A small weight that the guess leaves out can pass for rounding."""
        sizes = trial.probe.calls[0].sizes
        if trial.right or not trial.explained or self.matching_proven or self.slots(sizes) is None:
            return trial.explained
        return self._holds_same_weights(sizes) or not weights.lacks_one(self.matching, *self._slot_pair(sizes))

    def _wrong_under_any_weights(self, trial: Trial, plan: Plan) -> bool:
        """With its own weights, the output has the wrong shape, or is finite or not as fresh memory is."""
        probe, mismatch = trial.probe, trial.comparison.mismatch
        if mismatch is None or plan.overrides or probe.values or probe.gradients or probe.watch:
            return False
        if mismatch.kind == "structure":
            return self.reference.fixed_shapes
        if probe.filler == FILLER and mismatch.kind != "non-finite":
            return False
        other = self._trial(replace(probe, filler=OTHER_FILLER if probe.filler == FILLER else FILLER), plan)
        kinds = {(m := t.comparison.mismatch) is not None and m.kind == "non-finite" for t in (trial, other)}
        return other.status == "judged" and len(kinds) == 2

    def _slot_pair(self, sizes: Sizes) -> tuple[list[Slot], list[Slot]]:
        if (candidate := self.slots(sizes)) is None:
            raise _Stop(self._slots[sizes])
        return self.reference.slots(sizes), candidate

    def _holds_same_weights(self, sizes: Sizes) -> bool:
        if self.matching_proven and (self.matching.links or sizes == self.base.sizes):
            return True
        return weights.needs_no_proof(self.matching, *self._slot_pair(sizes), self.prebuilt)

    def plan(self, probe: Probe) -> Plan:
        return self._weights(probe, self._way)

    def unmatched(self, sizes: Sizes) -> bool:
        """Whether one of the reference's weights may have a counterpart that holds other values."""
        theirs, ours = self._slot_pair(sizes)
        return weights.unmatched(weights.settable(self.matching, theirs, ours)[0][0], theirs, ours)

    def _weights(self, probe: Probe, way: int) -> Plan:
        if not (probe.weights or probe.gradients or self.matching.links):
            return Plan()
        return plan_for(probe, self.reference, self.matching, way, *self._slot_pair(probe.calls[0].sizes))

    def _without_backward(self, probe: Probe) -> Trial | None:
        """Asked of the candidate first, because the reference's first backward takes a second."""
        if not self._optional(probe):
            return None
        if self._first_backward is None:
            self._first_backward = replace(self.observe(replace(self.base, gradients=True)), calls=[])
        others = [] if self._central(probe) else [t.execution for t in self.trials.values() if t.probe.gradients]
        if slow := next((e for e in (self._first_backward, *others) if e.slow_to_compile), None):
            return Trial(probe, "skipped", slow.message, self.describe(probe, None))
        return Trial(probe, "invalid") if self._first_backward.status == "inapplicable" else None

    def _trial(self, probe: Probe, plan: Plan) -> Trial:
        if unanswered := self._without_backward(probe):
            return unanswered
        try:
            prepared = self.reference.prepare(probe, plan.changed, frozenset(plan.names))
        except (torch.OutOfMemoryError, MemoryError):
            return self._out_of_memory(probe)
        except TooCostly:
            return Trial(
                probe, "skipped", "the reference's backward is too costly for the oracle", self.describe(probe, None)
            )
        except UsageError:
            raise
        except Exception as error:
            return Trial(probe, "invalid", f"the reference raises {one_line(error)}")
        words = self.describe(probe, prepared.inputs[probe.sizes, probe.sample])
        self.progress(words)
        execution = self.execute(probe, prepared.inputs, plan, prepared.rows)
        if execution.status == "raised" and probe == Probe(training=probe.training) and self.trials:
            # What the other shapes left behind may be the cause, as when they make torch.compile go dynamic.
            self.runner.load(self.limits())
            execution = self.execute(probe, prepared.inputs, plan, prepared.rows)
        try:
            damning = execution.status == "crashed" or (execution.status == "raised" and probe.as_given)
            if damning and self.options.device == "cuda" and isinstance(fault := prepared.expectation.on_device, str):
                return Trial(probe, "invalid", f"the reference raises {fault}")
            if execution.status != "ok":
                return self.unanswered(probe, execution, words)
            comparison = self._compare(prepared, execution.calls[-1], execution)
            power = self.reference.power(probe, prepared, plan.changed, self.model)
        except (torch.OutOfMemoryError, MemoryError):
            return self._out_of_memory(probe)
        self.unfollowed |= prepared.expectation.unfollowed
        if self.options.device == "cpu" and comparison.mismatch and not self._compiles(probe):
            # A GPU would have refused a kernel that does not fit, or its autotuner would have passed it over.
            compiled = self.execute(probe, prepared.inputs, plan, prepared.rows, compile=True)
            if compiled.status != "ok":
                return self.unanswered(probe, compiled, words)
            if compiled.work != execution.work:
                execution, comparison = compiled, self._compare(prepared, compiled.calls[-1], compiled)
        kept = execution if probe.earlier else replace(execution, calls=[])
        return Trial(probe, "judged", "", words, comparison, power, kept)

    def _out_of_memory(self, probe: Probe) -> Trial:
        self.reference.release(everything=True)
        words = self.describe(probe, None)
        return Trial(probe, "skipped", "the oracle ran out of memory", words, doubtful=probe.as_given)

    def _compare(self, prepared: Prepared, outputs: Outputs, execution: Execution) -> Comparison:
        possible = execution.tf32_possible
        result = judge(prepared.expectation, outputs, self.model, nan_input=prepared.nan_input, tf32_possible=possible)
        if prepared.rows and (mismatch := result.mismatch) and mismatch.index:
            index = (prepared.rows[1][mismatch.index[0]], *mismatch.index[1:])
            return replace(result, mismatch=replace(mismatch, index=index))
        return result

    def compare(self, probe: Probe, outputs: Outputs, execution: Execution) -> Comparison:
        """Hold other outputs to a probe's expectation."""
        return self._compare(self.reference.prepare(probe, self.changed(probe)), outputs, execution)

    def expected(self, probe: Probe) -> Outputs:
        """The reference's own outputs; none if it does not take the probe."""
        try:
            return self.reference.prepare(probe, self.changed(probe)).expectation.trace.native
        except Exception:
            return {}

    def changed(self, probe: Probe) -> frozenset[str]:
        return self.plan(probe).changed

    def unanswered(self, probe: Probe, execution: Execution, words: str) -> Trial:
        statuses: dict[str, Any] = {"raised": "refused", "crashed": "crashed", "inapplicable": "invalid"}
        excused = execution.too_slow or (execution.slow_to_compile and self._optional(probe))
        doubtful = execution.status == "unjudged" and self._owed(probe) and not excused
        status = statuses.get(execution.status, "skipped")
        return Trial(probe, status, execution.message, words, execution=execution, doubtful=doubtful)

    def _compiles(self, probe: Probe) -> bool:
        """Whether the probe's kernels are compiled in full and inspected, on a CPU too."""
        plain = probe.values is None and probe.dtype is None and not (probe.earlier or probe.gradients or probe.config)
        plain = plain and probe.question == probe and not probe.afterwards
        return plain and (probe.sizes == OWN or Probe(probe.sizes) in self.rungs)

    def execute(
        self,
        probe: Probe,
        inputs: dict[tuple[Sizes, int], list[Any]],
        plan: Plan | None = None,
        rows: tuple[int, list[int]] | None = None,
        calls: tuple[Call, ...] = (),
        compile: bool = False,
    ) -> Execution:
        """Run the candidate, with no judgement."""
        request = self.request(probe, inputs, plan, rows, calls, compile)
        measure = self.sizer.measure(probe.sizes)
        returned = 8 * (measure.largest if measure else SMALL) * 2 * min(len(request["calls"]), 8)
        payload = returned + sum(tensor.nbytes for tensor in tensors_in(request))
        if probe.watch not in PAST_INT32 or self.options.device != "cuda":
            execution = self._ask(request, self._compile_seconds(probe), payload)
            if probe.watch in FENCED and execution.status == "crashed":
                return self._ask(request | {"attribute": True}, self._compile_seconds(probe), payload)
            return execution
        if self._is_control and probe in self.reference.controls:
            return self.reference.controls[probe]
        execution = self._with_room(request, payload)
        if execution.message == endings.OUT_OF_MEMORY:  # A neighbour may have grown meanwhile.
            execution = self._with_room(request, payload)
        if self._is_control and execution.status not in ("internal", "unjudged"):
            self.reference.controls[probe] = execution
        return execution

    def _with_room(self, request: dict[str, Any], payload: int) -> Execution:
        started = time.monotonic()
        with self.runners.room.claimed(huge.bytes_needed(request), self.runners.turns.give_way) as obstacle:
            self.deadline += time.monotonic() - started
            return Execution("unjudged", obstacle) if obstacle else self._ask(request, self._side_seconds, payload)

    def _compile_seconds(self, probe: Probe) -> float:
        usual = self._central(probe) and probe.dtype is None and probe.layout is None
        if self._optional(probe) and not self.patient:
            return _BACKWARD_COMPILE_SECONDS if usual else min(self._side_seconds, _BACKWARD_COMPILE_SECONDS)
        return _BUILD_SECONDS if usual or probe.tune or self.patient or self._owed(probe) else self._side_seconds

    def _optional(self, probe: Probe) -> bool:
        return probe.gradients and not self.options.train

    def _owed(self, probe: Probe) -> bool:
        """Whether this machine can run a kernel does not depend on the values, so such an excuse cannot buy a pass."""
        plain = self.trials.get(probe.plain) if probe.values else None
        return probe.as_given or (plain is not None and plain.status == "judged")

    def _central(self, probe: Probe) -> bool:
        return probe.sizes in (OWN, self.base.sizes) or self._compiles(probe)

    def request(
        self,
        probe: Probe,
        inputs: dict[tuple[Sizes, int], list[Any]],
        plan: Plan | None = None,
        rows: tuple[int, list[int]] | None = None,
        calls: tuple[Call, ...] = (),
        compile: bool = False,
    ) -> dict[str, Any]:
        """What the runner is sent."""
        plan, calls, order = plan or self.plan(probe), calls or probe.calls, list(inputs)
        reference, layout, given = self.reference, probe.layout, list(inputs.values())
        count = len(given[0])
        gradients = reference.gradient_request(count, plan.names, not self.options.train)
        runs = len(calls) * (4 if probe.watch == "spoiled" else 1)
        request = {
            "do": "run",
            **reference.construction(calls[0].sizes),
            "overrides": plan.overrides,
            "cast": reference.cast(probe),
            "training": probe.training,
            "inputs": [layout.applied(arguments, probe.laid) for arguments in given] if layout else given,
            "offsets": [layout.offset * chosen for chosen in layout.chosen(given[0], probe.laid)] if layout else [],
            "names": reference.names(count),
            "calls": [(order.index((c.sizes, c.sample)), reference.call_seed(c), c.training) for c in calls],
            "gradients": gradients if probe.gradients else None,
            "rows": rows,
            "config": probe.config,
            "tune": probe.tune,
            "filler": probe.filler,
            "watch": probe.watch,
            "afterwards": probe.afterwards,
            "strided": layout is not None,
            "budget": (OWN_WORK if self._central(probe) else _WORK) * runs,
            "compile": compile or self._compiles(probe),
            "inspect": self._compiles(probe),
        }
        if probe.watch == "huge":
            request |= {"batched": reference.batched, "rows": huge.rows(self.sizer, probe.sizes, rows)}
        elif probe.watch == "huge, summed" and self.sizer.leading:
            total = huge.rows(self.sizer, probe.sizes, None)[0]
            request |= reference.construction(reference.task.resized(probe.sizes, self.sizer.leading.at(total)))
            request |= {"batched": huge.stacked(self.sizer, probe.sizes), "rows": (total, []), "overrides": {}}
        elif probe.watch in (*TIMED, *SPOILING):
            request["in_place"] = self.writes_inputs(probe)
            request["copies_count"] = probe.watch != "spoiled" or not reference.arithmetic(probe)[0]
        return request

    def describe(self, probe: Probe, inputs: list[Any] | None) -> str:
        return describe(self.reference, probe, inputs)
