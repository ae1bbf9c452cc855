"""Emptying the L2 cache between timed calls, which also keeps the GPU from waiting for the host."""

from __future__ import annotations

import torch

_BYTES = 2**28  # as `triton.testing.do_bench` does
_PASSES = 2  # in a run. With two runs for each call, even a slow host stays ahead, and leaves no gap to hide work in.
_HEAD_SECONDS = 3e-5  # Work could hide behind the head, so it lasts only about what a wait for the GPU costs.
_ALIGNMENT = 1024


class Flush:
    """Every run writes as much, whether or not its head was sent early. The judge's clock relies on that."""

    def __init__(self, device: str, bytes_per_second: float) -> None:
        self._whole = torch.empty(_BYTES // 4, dtype=torch.int32, device=device)
        cut = int(bytes_per_second * _HEAD_SECONDS) // self._whole.element_size() // _ALIGNMENT * _ALIGNMENT
        self._head, self._tail = self._whole[:cut], self._whole[cut:]
        self._next = self._whole

    def send_head(self) -> None:
        """The start of the next run."""
        self._head.zero_()
        self._next = self._tail

    def run(self) -> None:
        for _ in range(_PASSES):
            self._next.zero_()
            self._next = self._whole
