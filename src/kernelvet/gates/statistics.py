"""Judging a candidate that draws its own random numbers."""

from __future__ import annotations

import torch

from kernelvet.gates.gate import Inquiry
from kernelvet.oracle.expectation import Outputs
from kernelvet.probes.probe import Call, Probe
from kernelvet.tensors import same_bits

_ROLLS = 24
_DEVIATIONS = 8


def compare_statistics(inquiry: Inquiry, probe: Probe, must_vary: bool = False) -> None:
    """The candidate's average must lie within the spread of single runs of the reference.

    A low rate that is ignored may lie there too, and `must_vary` shows it.
    """
    lab = inquiry.lab
    calls = tuple(Call(probe.sizes, roll=roll, training=probe.training) for roll in range(2 * _ROLLS))
    inputs = lab.reference.make_inputs(probe)
    execution = lab.execute(probe, inputs, calls=calls[: _ROLLS // 3])
    if execution.status != "ok":
        inquiry.skip(execution.message, "statistics in train mode")
        return
    runs = lab.reference.run(probe, lab.options.device, inputs, calls=calls, changed=lab.changed(probe))
    words = lab.describe(probe, inputs[probe.sizes, 0]) + "; train mode" * (probe.training is None)
    inquiry.probes += 1
    stuck = must_vary and all(same_bits(execution.calls[0], call) for call in execution.calls[1:])
    if stuck and not any(same_bits(runs[0], run) for run in runs[1:]):
        inquiry.report("fragile", "gives one output for every seed, where the reference's is random", input=words)
        return
    for name, tensor in runs[0].items():
        if any(name not in call or call[name].shape != tensor.shape for call in execution.calls):
            continue
        centre = torch.stack([run[name].double().cpu() for run in runs[_ROLLS:]]).mean(0)
        theirs, ours = _statistics(runs[:_ROLLS], name, centre), _statistics(execution.calls, name, centre)
        for statistic, expected in theirs.items():
            mean, got = expected.mean().item(), ours[statistic].mean().item()
            rounding = 1e-2 * max(abs(mean), 1 / max(1, tensor.numel()) if statistic == "share of zeros" else 0)
            allowed = _DEVIATIONS * expected.std().item() + rounding
            if not abs(got - mean) <= allowed and expected.isfinite().all():
                inquiry.report(
                    "broken" if probe.as_given else "fragile",
                    f"its random output has another distribution: the {statistic} differs",
                    input=words,
                    where=name,
                    got=f"{got:.4g}",
                    expected=f"{mean:.4g} +- {allowed:.2g}",
                )
                return


def _statistics(runs: list[Outputs], name: str, centre: torch.Tensor) -> dict[str, torch.Tensor]:
    stacked, centre = torch.stack([run[name].double().cpu().flatten() for run in runs]), centre.flatten()
    return {
        "share of zeros": (stacked == 0).double().mean(1),
        "scale": (stacked * centre).mean(1) / centre.square().mean(),
        "spread": (stacked - centre).square().mean(1).sqrt(),
    }
