"""The output must be on the inputs' device, and the data must not visit the host on the way.

**Why.** A copy to the host stalls the stream and breaks CUDA graphs, and it means that the CPU does the work.

**Tried with** the ordinary probes, watching every copy that goes through PyTorch. Copying more than the reference does
is a failure, except for up to 4 elements, such as a scalar read with `.item()`, which is a note. What only a first call
copies does not count. A direct `cudaMemcpy` in an extension is not seen. It needs a GPU.

```python
order = torch.sort(ids.cpu()).indices.to(ids.device)    # fails
order = torch.sort(ids).indices                         # passes
```
"""

from __future__ import annotations

from kernelvet.gates.findings import severity_of
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import Call, Probe
from kernelvet.runner.memory import MemoryWatcher

_SCALARS = 4


def inspect(inquiry: Inquiry) -> None:
    lab = inquiry.lab
    if lab.options.device != "cuda":
        inquiry.skip("it needs a GPU")
        return
    trials = [lab.run(probe) for probe in (Probe(), inquiry.base)]
    trial = next((trial for trial in trials if trial.status == "judged"), None)
    if trial is None:
        inquiry.serves(inquiry.base)
        return
    inquiry.probes += 1
    execution = trial.execution
    if not execution.misplaced and not execution.host_elements:
        return
    watcher = MemoryWatcher(fill=False)
    outputs = lab.reference.run(trial.probe, "cuda", watcher=watcher)[-1]
    if execution.misplaced and all(tensor.is_cuda for tensor in outputs.values()):
        message = f"leaves the device: {execution.misplaced}"
        inquiry.report(severity_of(trial, lab), message, tolerance_free=True, input=trial.input)
    elif (extra := _copied_when_warm(lab, trial) - watcher.host_elements) > 0:
        message = f"copies {extra:,} element{'s' * (extra != 1)} to the host during the call"
        inquiry.report("fragile" if extra > _SCALARS else "note", message, tolerance_free=True, input=trial.input)


def _copied_when_warm(lab: Lab, trial: Trial) -> int:
    """A first call may copy while it compiles or tunes."""
    calls = tuple(Call(trial.probe.sizes, sample) for sample in (0, 1))
    once, twice = (lab.observe(trial.probe, some) for some in (calls[:1], calls))
    if once.status != "ok" or twice.status != "ok":
        return trial.execution.host_elements
    return twice.host_elements - once.host_elements


GATE = Gate("RES-01", "stay on the device", 1, __doc__, inspect)
