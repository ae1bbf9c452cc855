"""The work must be ordered on the caller's stream, and no thread may go on with it after the call returns.

**Why.** A launch on the default stream reads its input before the caller's stream has written it. Work on a private
stream or thread that nobody waits for escapes the timer, and hands the caller a result that is not there yet.

**Tried with** a busy stream that is not the default. The inputs hold other values until that stream reaches the call,
and again once it has passed it. In a second run, work on any other stream or thread is held back. A thread
that outlives the call and does no harm is a note. A CPU has no streams, so only threads are tried there.

```cuda
kernel<<<grid, block>>>(x, y);                                         // fails: the default stream
kernel<<<grid, block, 0, at::cuda::getCurrentCUDAStream()>>>(x, y);    // passes
```
"""

from __future__ import annotations

from dataclasses import replace

from kernelvet.gates.findings import finding_for
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes.probe import Call


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    if lab.run(base).status != "judged":
        inquiry.serves(base)
        return
    on_gpu = lab.options.device == "cuda"
    calm = replace(base, earlier=(Call(base.sizes, sample=1),) * 2)
    trial = lab.run(replace(calm, watch="held back"))
    if not on_gpu:
        inquiry.skip("it needs a GPU", "streams")
    elif trial.right:
        inquiry.judge(trial)
        trial = lab.run(replace(calm, watch="stream"))
    threads, late = trial.execution.threads, trial.execution.late
    if trial.right or trial.status in ("refused", "skipped", "invalid"):
        inquiry.judge(trial)
        if threads:
            inquiry.report("note", "leaves a thread running when it returns", input=trial.input)
    elif not late and not lab.run(replace(calm, watch="settled")).right:
        inquiry.skip("it fails even when all its work is waited for", trial.input)
    elif finding := finding_for(inquiry.gate.id, trial, lab):
        inquiry.probes += 1
        culprit = "a thread that goes on after the call returns" if late or not on_gpu else "another stream"
        message = f"is not finished, or starts too early, on the caller's {'stream' if on_gpu else 'thread'}"
        cause = f"it works on {culprit}, without the waits that would order it"
        inquiry.add(replace(finding, message=f"{message}: {finding.message}", cause=cause, tolerance_free=True), trial)


GATE = Gate("ORD-04", "use the caller's stream and be finished with it", 2, __doc__, inspect)
