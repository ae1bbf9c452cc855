"""A causal convolution over each channel's last few tokens, which stops at the start of a packed sequence."""

import torch
from torch import Tensor, nn

from gatedscan.call import count_sequences


class ShortConvolution(nn.Module):
    """A sum of shifted rows, so that its gradient is a plain reduction, with the same bits on every run."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        fading = torch.logspace(1 - size, 0, size, base=2)  # At first a token counts about half as much as the next.
        self.weight = nn.Parameter(fading[:, None] * torch.empty(size, channels).uniform_(0.5, 1.5))
        self.reach = size - 1

    def forward(self, x: Tensor, recent: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
        """`recent` is the `reach` inputs before each sequence, [N, reach, C]. Returns the output, and the next such."""
        sequences = count_sequences(x, cu_seqlens)
        recent = x.new_zeros(sequences, self.reach, x.shape[2]) if recent is None else recent.to(x.dtype)
        if cu_seqlens is not None:
            return self._packed(x[0], recent, cu_seqlens)
        rows = torch.cat([recent, x], 1)
        return self._slide(rows), rows[:, x.shape[1] :].clone()  # A view would keep the whole prompt alive.

    def _packed(self, x: Tensor, recent: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
        """Lays each sequence out behind its own recent rows. Masking by zeros instead would let a NaN across."""
        length, channels = x.shape
        offsets = cu_seqlens.long().clamp(0, length).cummax(0).values  # On a GPU nobody has checked them.
        tokens, sequences, lags = (torch.arange(n, device=x.device) for n in (length, len(recent), self.reach))
        places = tokens + self.reach * torch.searchsorted(offsets[:-1], tokens, right=True)
        gaps = self.reach * (sequences[:, None] + 1) + lags

        rows = x.new_zeros(length + self.reach * (len(recent) + 1), channels)
        rows[places + self.reach] = x
        rows[offsets[:-1, None] + gaps] = recent
        return self._slide(rows[None])[:, places], rows[offsets[1:, None] + gaps]

    def _slide(self, rows: Tensor) -> Tensor:
        weight = self.weight.to(torch.promote_types(rows.dtype, torch.float32))
        length = rows.shape[1] - self.reach
        total = rows[:, :length] * weight[0]
        for lag in range(1, self.reach + 1):
            total += rows[:, lag : lag + length] * weight[lag]
        return total.to(rows.dtype)
