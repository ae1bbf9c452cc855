"""The right outputs for one probe, and the noise around each element."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from kernelvet.errors import one_line
from kernelvet.oracle.noise import AMPLIFICATION, Arithmetic, Model, unit_roundoff
from kernelvet.oracle.replay import Replay, Unreplayable, row_rms, wide
from kernelvet.oracle.rules import CONTRACTIONS, EXTREMES, GELUS, KINKS, STEPS
from kernelvet.oracle.trace import Trace

Outputs = dict[str, Tensor]


def widened(tensor: Tensor) -> Tensor:
    """Floats as float64, and complex numbers as pairs of them."""
    tensor = tensor.to(wide(tensor.dtype))
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@dataclass
class Band:
    """Where an implementation that fits one model may land."""

    centre: Outputs
    reach: Outputs  # the farthest that any noisy run went; infinite where one left the finite numbers
    runs: int = 0
    scales: dict[int, list[Tensor]] = field(default_factory=dict)
    _noise: dict[str, tuple[int, Tensor]] = field(default_factory=dict)

    def noise(self, name: str) -> Tensor:
        """A few runs can miss an element's noise, so it is at least its row's."""
        if name not in self._noise or self._noise[name][0] != self.runs:
            reach = self.reach[name]
            self._noise[name] = self.runs, torch.maximum(reach, row_rms(reach)).div_(AMPLIFICATION)
        return self._noise[name][1]


class Expectation:
    def __init__(
        self, trace: Trace, patterned: bool, rerun: Callable[[bool], Outputs], spread: Outputs | None = None
    ) -> None:
        """`rerun` runs the reference as a user would; given True, with its inputs moved by one rounding."""
        self.trace = trace
        self.patterned = patterned
        self.spread = spread or {}  # true where the contract lets a result be NaN or infinite
        self._rerun = rerun
        self._bands: dict[Model, Band] = {}
        self._replayable = True
        self.unfollowed = set(trace.opaque)
        self.dtypes = {name: tensor.dtype for name, tensor in trace.native.items()}
        self.has_steps = trace.uses(STEPS) or not all(dtype.is_floating_point for dtype in self.dtypes.values())
        # Equal values get equal noise, so on patterned input a few runs may all fall on a kink's flat side.
        self.one_sided = patterned and trace.uses(KINKS)
        self.selects = trace.uses(KINKS | EXTREMES)
        self.has_products = trace.uses(CONTRACTIONS)
        self.has_gelu = trace.uses(GELUS)
        self.size = sum(storage.size for storage in trace.storages)

    def unowed(self, name: str) -> Tensor:
        """Within `spread`, a gradient's own NaNs: which elements they reach depends on how the reference is written."""
        return self.spread[name] & ~self.trace.native[name].isfinite() & name.startswith("gradient of ")

    @cached_property
    def native(self) -> Outputs:
        """What the reference itself returns on the candidate's device, or as recorded if it fails there."""
        return self._like_trace(self.trace.native if isinstance(self.on_device, str) else self.on_device)

    @cached_property
    def on_device(self) -> Outputs | str:
        """The reference's outputs on the candidate's device, or what it raises there."""
        try:
            return self._rerun(False)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return one_line(error)

    def _like_trace(self, outputs: Outputs) -> Outputs:
        return {
            name: widened(outputs[name].to(own.device) if outputs[name].shape == own.shape else own)
            for name, own in self.trace.native.items()
        }

    def band(self, model: Model, runs: int) -> Band:
        if model not in self._bands:
            centre = self._centre(model)
            self._bands[model] = Band(centre, {name: self._least_reach(name, centre[name], model) for name in centre})
        band = self._bands[model]
        while band.runs < runs and self._replayable:
            band.runs += 1
            try:
                noisy = self._replay(Arithmetic(model, band.runs, self.patterned, band.scales))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Noise can change a shape that depends on values, or spoil an index.
                self._fall_back(error)
                return self.band(model, runs)
            for name in band.centre:
                moved = _distance(noisy.pop(name), band.centre[name])
                torch.maximum(band.reach[name], moved, out=band.reach[name])
        return band

    def _replay(self, arithmetic: Arithmetic) -> Outputs:
        outputs = Replay(self.trace, arithmetic, self.unfollowed).run()
        return {name: widened(tensor) for name, tensor in outputs.items()}

    def _centre(self, model: Model) -> Outputs:
        meaning = Model(other_gelu=model.other_gelu, zeros_win=model.zeros_win)
        if model != meaning:
            return self.band(meaning, 0).centre
        if self._replayable:
            try:
                return self._replay(Arithmetic(model, None, self.patterned, {}))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._fall_back(error)
        return self._like_trace(self.trace.native)

    def _fall_back(self, error: Exception) -> None:
        self.unfollowed.add(str(error) if isinstance(error, Unreplayable) else f"the reference ({one_line(error, 80)})")
        self._replayable = False
        self._bands.clear()

    def _least_reach(self, name: str, centre: Tensor, model: Model) -> Tensor:
        """Zero, unless steps were out of sight. Then: a sum over the largest tensor, and the measured conditioning."""
        if not centre.is_floating_point() or (self._replayable and not self.trace.opaque):
            return torch.zeros_like(centre, dtype=torch.float64)
        arithmetic = Arithmetic(model, None, self.patterned, {})
        arithmetic.begin(self.dtypes[name])
        terms = max(storage.size for storage in self.trace.storages)
        relative = arithmetic.u + arithmetic.u_sum * math.sqrt(terms)
        if model.tf32 and self.dtypes[name] == torch.float32:
            relative += unit_roundoff(torch.float16)
        moved = _distance(self._jittered[name], self.native[name])
        return AMPLIFICATION * (relative * (centre.abs().nan_to_num(0.0, 0.0) + row_rms(centre)) + moved)

    @cached_property
    def _jittered(self) -> Outputs:
        return self._like_trace(self._rerun(True))


def _distance(moved: Tensor, centre: Tensor) -> Tensor:
    if not centre.is_floating_point():
        return torch.where(moved == centre, 0.0, math.inf).double()
    distance = (moved - centre).abs_().nan_to_num_(math.inf, math.inf)
    return distance if centre.sum().isfinite() else distance.masked_fill_(~centre.isfinite(), 0.0)
