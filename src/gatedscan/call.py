"""One call of the recurrence, in the form that every back end takes."""

from typing import Literal, NamedTuple

from torch import Tensor

L2_EPSILON = 1e-6
# Past this, exp() is 0 or infinite in float64 too. Clamping a gate keeps infinities out of sums and products.
GATE_LIMIT = 1e4

Backend = Literal["auto", "portable", "native"]


class Inputs(NamedTuple):
    """The tensors that have gradients. The member follows from which are given, and from their ranks."""

    q: Tensor  # [B, T, H, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, HV, V]
    g: Tensor | None = None  # the decay's logarithm: [B, T, HV] or [B, T, HV, K]
    b: Tensor | None = None  # the erase gate: [B, T, HV, K], or beta, [B, T, HV], which is the write gate too
    w: Tensor | None = None  # the write gate, beside a `b` for each channel: [B, T, HV, V]
    state: Tensor | None = None  # [N, HV, K, V]

    @property
    def decays_by_channel(self) -> bool:
        return self.g is not None and self.g.dim() == 4

    def tokens(self, start: int, end: int) -> "Inputs":
        """These tokens, with the same state."""
        given = {name: x for name, x in self._asdict().items() if x is not None and name != "state"}
        return self._replace(**{name: x[:, start:end] for name, x in given.items()})


class Settings(NamedTuple):
    cu_seqlens: Tensor | None
    scale: float
    l2norm: bool = False
    v_first: bool = False  # states are [N, HV, V, K]
    final_state: bool = True
    backend: str = "auto"  # a Backend


def count_sequences(tokens: Tensor, cu_seqlens: Tensor | None) -> int:
    return tokens.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def state_shape(x: Inputs, settings: Settings) -> tuple[int, int, int, int]:
    sequences = count_sequences(x.q, settings.cu_seqlens)
    heads, keys, values = x.v.shape[2], x.q.shape[3], x.v.shape[3]
    return (sequences, heads, values, keys) if settings.v_first else (sequences, heads, keys, values)
