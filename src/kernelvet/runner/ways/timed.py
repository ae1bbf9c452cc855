"""Calling a model as a benchmark does: on the same tensors, back to back, between events, and under no mode of ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernelvet.runner.waiting import finish_launches
from kernelvet.runner.ways.ordinary import Message, Way, on_host


class Timed(Way):
    """`settled` also waits for the whole device after each call."""

    def run(self, build: Callable[[], Any]) -> Message:
        model, calls = build(), self.request["calls"]
        samples = self.staged()
        held = calls[0][0]
        arguments, kept = self.arguments(held), []
        for sample, seed, training in calls:
            if sample != held or self.request["in_place"]:
                arguments.overwrite(samples[held := sample])
            self.begin(model, seed, training)
            self._mark()
            outputs = self.call(model, arguments.values)
            self._mark()
            if self.request["watch"] == "settled":
                finish_launches(self.device)
            kept.append({name: self.wanted(tensor).clone() for name, tensor in outputs.items()})
        finish_launches(self.device)
        return {"calls": [on_host(outputs) for outputs in kept]}

    def _mark(self) -> None:
        if self.device == "cuda":
            torch.cuda.Event(enable_timing=True).record()
