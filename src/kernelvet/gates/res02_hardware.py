"""The compiled kernel must fit the architecture's shared memory, tensor memory and registers, and keep its rules.

**Why.** A tile that fits an H100's 227 KiB of shared memory does not launch on a card with 99 KiB. Registers that
spill to memory are only slow, so they are a note. Blackwell's `tcgen05` instructions have rules, most of which
ptxas does not enforce, and a kernel that breaks one hangs, traps or races.

**Read from** the kernels compiled for the ordinary probes: for the GPU in use, or ahead of time for `--arch` (`sm_90`
when there is no GPU). Of an autotuner's configs it reads the first that fits. A CUDA extension is read as built, and
only its static shared memory is seen. TileLang's kernels are not read.

**The tcgen05 rules** are checked in any PTX that has those instructions: a Triton kernel's with `--arch sm_100` or
`sm_103` or on such a GPU, and an extension's if it was built with its PTX. A finding names the rule and the line. The
compiler can be the one at fault. `docs/tcgen05-rules.md` lists the rules.

```python
matmul[grid](..., BM=256, BN=256, BK=128, num_stages=4)    # fails: over 227 KiB for fp32
matmul[grid](..., BM=128, BN=128, BK=32, num_stages=3)     # passes
```
"""

from __future__ import annotations

from kernelvet.gates.findings import severity_of
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.hardware import REGISTERS_PER_BLOCK, SHARED_MEMORY, TENSOR_MEMORY_COLUMNS
from kernelvet.probes.probe import Probe
from kernelvet.runner.execution import Resources


def inspect(inquiry: Inquiry) -> None:
    lab = inquiry.lab
    trials = [lab.run(probe) for probe in (Probe(), Probe(inquiry.base.sizes))]
    trial = next((trial for trial in trials if trial.execution.oversized or trial.execution.resources), None)
    if trial is None:
        inquiry.skip("no compiled kernel of the candidate's ran")
        return
    inquiry.probes += 1
    if trial.execution.oversized:
        message = f"does not fit the hardware: {trial.reason}"
        inquiry.report(severity_of(trial, lab), message, tolerance_free=True, input=trial.input)
        return
    kernels = list(dict.fromkeys(trial.execution.resources))
    inquiry.measured["kernels"] = [
        {"name": k.kernel, "registers": k.registers, "spill_bytes": k.stack, "shared_bytes": k.shared} for k in kernels
    ]
    for kernel in kernels:
        # It ran on the device at hand, so only another architecture can be too small for it.
        if lab.options.arch and (excess := _excess(kernel, lab.options.arch)):
            message = f"{kernel.kernel} does not fit sm_{lab.options.arch}: {excess}"
            inquiry.report("fragile", message, tolerance_free=True, input=trial.input)
        for violation in kernel.violations:
            message = f"{kernel.kernel} breaks the tcgen05 rule {violation}"
            inquiry.report("fragile", message, tolerance_free=True, input=trial.input)
        if kernel.stack:
            message = f"{kernel.kernel} spills {kernel.stack:,} bytes a thread to local memory"
            inquiry.report("note", message, input=trial.input)


def _excess(kernel: Resources, arch: int) -> str | None:
    for used, limit, what in (
        (kernel.shared, SHARED_MEMORY[arch], "bytes of shared memory"),
        (kernel.tensor_columns, TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
        (kernel.registers * kernel.threads, REGISTERS_PER_BLOCK, "registers a block"),
    ):
        if used > limit:
            return f"it needs {used:,} {what}, of {limit:,}"
    return None


GATE = Gate("RES-02", "fit the hardware", 1, __doc__, inspect)
