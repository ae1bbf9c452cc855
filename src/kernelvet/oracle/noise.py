"""Float64 arithmetic that errs as much as any honest implementation in the working dtype could."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelvet.oracle.threshold import THRESHOLD
from kernelvet.tensors import HALVES

# Noisy runs err this many times too much, so that they cross every step (floor, argmax) that a kernel might.
AMPLIFICATION = THRESHOLD / 2

# Adding n terms that round the same way each time errs by about n/8 roundings, not sqrt(n).
_BIAS = 1 / 8
# Rounding to nearest errs by about a third of the unit roundoff on average. A 16-bit result is computed in fp32 and
# only rounded, so it gets that and not the bound, which would excuse errors of tens of percent.
_TYPICAL_ROUNDING = 0.35
# Tensor cores truncate TF32 operands to 10 bits. Each product shrinks by 7e-4 on average and scatters by 3e-4 about
# that, which is 4 times less than bf16 operands scatter: these keep the two apart at the threshold.
_TF32_SHRINK = 1.8e-4
_TF32_SCATTER = 2.2e-4
# In this run every product errs the same way, as in a deep network that is TF32 throughout. A failure must survive it.
_STEADY_RUN = 3

# A kernel may multiply two factors before the rest, as a scale and a decay, and that product is flushed sooner.
EARLY_FLUSH = 2**8

_SIGN_AND_FRACTION = ~(0x7FF << 52)
_ONE = 0x3FF << 52


@dataclass(frozen=True)
class Model:
    """What an implementation is assumed to do beyond rounding in the working dtype."""

    flush: int = 0  # what is below this many times the least normal number becomes zero
    tf32: bool = False  # products take TF32 operands
    other_gelu: bool = False  # GELU's tanh form stands in for the erf form, or the reverse
    rounded_to: torch.dtype | None = None  # every value passes through a narrower dtype
    zeros_win: bool = False  # an exact zero times NaN is zero, as when a kernel skips masked terms


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def is_power_of_two(factor: object) -> bool:
    """Scaling by one is exact, so a value that lands on a step stays there."""
    return isinstance(factor, int | float) and abs(math.frexp(factor)[0]) == 0.5


class Arithmetic:
    """One noisy run. `begin` names each operation's dtype before its rule calls the other methods."""

    def __init__(self, model: Model, run: int | None, patterned: bool, scales: dict[int, list[Tensor]]) -> None:
        """Run None adds no noise. `scales` is shared between runs: a sum's noise level is worked out once."""
        self.model = model
        self.noisy = run is not None
        self.patterned = patterned
        self._random = random.Random(run)
        self._scales = scales
        self._sums = 0
        self._steady, self._sign = run == _STEADY_RUN, 0
        self.begin(torch.float32)

    def begin(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.u = unit_roundoff(dtype) * (_TYPICAL_ROUNDING if dtype in HALVES else 1.0)
        self.u_sum = unit_roundoff(torch.float32 if dtype in HALVES else dtype)
        info = torch.finfo(dtype)
        self.quantum = info.tiny * info.eps
        accumulator = torch.finfo(torch.float32 if dtype in HALVES else dtype)
        self.underflow = accumulator.tiny * (self.model.flush or accumulator.eps)
        if narrow := self.model.rounded_to:
            self.u = max(self.u, (_TYPICAL_ROUNDING if narrow in HALVES else 1.0) * unit_roundoff(narrow))
            self.u_sum = unit_roundoff(torch.float32)
            self.quantum = max(self.quantum, _TYPICAL_ROUNDING * torch.finfo(narrow).tiny * torch.finfo(narrow).eps)

    def perturb(self, y: Tensor, scale: Tensor) -> Tensor:
        """Add about `scale` of either sign. The draw is a hash of the value, so exact ties stay exact."""
        if not self.noisy:
            return y
        if y.is_complex():
            return torch.complex(self.perturb(y.real, scale), self.perturb(y.imag, scale))
        hashed = (y.view(torch.int64) + self._random.getrandbits(62)).mul_(self._random.getrandbits(63) | 1)
        # With the exponent of 1.0, the hash is a number between 1 and 2, of either sign. None is near zero.
        draw = hashed.bitwise_and_(_SIGN_AND_FRACTION).bitwise_or_(_ONE).view(torch.float64)
        draw.mul_(scale).nan_to_num_(0.0, 0.0, 0.0)
        return torch.add(y, draw, alpha=0.75 * AMPLIFICATION, out=draw)

    def round(self, y: Tensor, beside: Tensor | float = 0.0) -> Tensor:
        """One rounding of y, and of an intermediate as large as `beside`."""
        if not self.noisy:
            return y
        y = self._flushed(y)
        size = y.abs() if isinstance(beside, float) and not beside else y.abs().add_(beside)
        return self.perturb(y, size.sign().mul_(self.quantum).add_(size, alpha=self.u))

    def load(self, x: Tensor) -> Tensor:
        """An input or a weight, which is exact unless the model narrows or flushes it."""
        return self.round(x) if self.model.rounded_to else self._flushed(x)

    def _flushed(self, y: Tensor) -> Tensor:
        if not (self.model.flush and self.noisy):
            return y
        return y.masked_fill(y.abs() < max(torch.finfo(self.dtype).tiny, self.underflow), 0)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """The error follows the operands, because a kernel may regroup or scale them before they cancel."""
        return self.round(a + b, torch.minimum(a.abs(), b.abs()) if self.noisy else 0.0)

    def multiply(self, a: Tensor, b: Tensor | float) -> Tensor:
        product = a * b
        if self.model.zeros_win:
            product = product.masked_fill((a == 0) | (b == 0), 0.0)
        return product if is_power_of_two(b) else self.round(product)

    def exp(self, x: Tensor) -> Tensor:
        """Hardware computes 2 ** (x * log2(e)), and that product is rounded."""
        y = x.exp()
        return self.round(y, (y * x.abs()).nan_to_num_(0.0) * (self.u_sum / self.u))

    def log(self, x: Tensor) -> Tensor:
        return self.round(x.log(), 1.0)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(self._random.getrandbits(32)))

    def cached(self, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        self._sums += 1
        if self._sums not in self._scales:
            self._scales[self._sums] = compute()
        return self._scales[self._sums]

    def sum(self, terms: Tensor, dims: Sequence[int], keepdim: bool = True) -> Tensor:
        """A sum in any order, accumulated in at least fp32."""
        if not terms.dim() or not terms.numel() or not self.noisy:
            return terms.sum(list(dims), keepdim) if terms.dim() else terms.clone()
        y = terms.sum(list(dims), keepdim)
        last = list(range(-len(dims), 0))
        (scale,) = self.cached(lambda: [_sum_noise(terms.movedim(sorted(dims), last).flatten(last[0]), self.u_sum)])
        return self.round(self.perturb(y, scale.reshape(y.shape)))

    def mean(self, terms: Tensor, dims: Sequence[int], keepdim: bool = True) -> Tensor:
        return self.sum(terms / math.prod(terms.shape[dim] for dim in dims if terms.dim()), dims, keepdim)

    def cumsum(self, terms: Tensor, dim: int) -> Tensor:
        y = terms.cumsum(dim)
        if not terms.dim() or not terms.numel() or not self.noisy:
            return y
        (scale,) = self.cached(lambda: [_sum_noise(terms.movedim(dim, -1), self.u_sum, each_prefix=True)])
        return self.round(self.perturb(y, scale.movedim(-1, dim)))

    def accumulate(self, y: Tensor, count: int, magnitude: Callable[[], Tensor]) -> Tensor:
        """The error of y, a sum of `count` terms that are not at hand, whose sizes add up to `magnitude`."""
        if not self.noisy:
            return y
        (scale,) = self.cached(lambda: [magnitude().nan_to_num(0.0, 0.0, 0.0) * self._growth(count)])
        return self.round(self.perturb(y, scale))

    def _growth(self, count: int) -> float:
        return self.u_sum * (math.sqrt(count) + (_BIAS * count if self.patterned else 0.0))

    def contract(
        self, product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, count: int, bias: Tensor | None = None
    ) -> Tensor:
        """A matmul or convolution, with `count` products in each element."""
        y = product(a, b)
        if self.model.zeros_win:
            spoilt = product(a.isnan().to(a.dtype), (b != 0).to(a.dtype))
            spoilt += product((a != 0).to(a.dtype), b.isnan().to(a.dtype))
            y = torch.where(spoilt > 0.5, y, product(a.masked_fill(a.isnan(), 0), b.masked_fill(b.isnan(), 0)))
        if not self.noisy:
            return y if bias is None else y + bias

        def sizes() -> list[Tensor]:
            left, right = a.abs().nan_to_num_(0.0, 0.0), b.abs().nan_to_num_(0.0, 0.0)
            norm = product(left.square(), right.square()).abs_().sqrt_()
            # Patterned terms can make partial sums as large as the sum of their sizes.
            reach = product(left, right).abs_() if self.patterned else y.abs() + norm
            reach = reach if bias is None else reach + bias.abs()
            underflow = norm.sign().mul_(math.sqrt(count) * self.underflow)
            # Patterned operands may all be truncated alike.
            truncated = reach + norm if self.patterned else norm
            return [reach.mul_(self._growth(count)).add_(underflow), truncated]

        scale, truncated = self.cached(sizes)
        if self.model.tf32 and self.dtype == torch.float32:
            drawn = self._random.choice((-1, 1))
            self._sign = self._sign if self._steady and self._sign else drawn
            y = self.perturb(y, truncated * _TF32_SCATTER) * (1 + AMPLIFICATION * _TF32_SHRINK * self._sign)
        return self.round(self.perturb(y if bias is None else y + bias, scale))


def _sum_noise(terms: Tensor, u: float, each_prefix: bool = False) -> Tensor:
    """The noise of sums along the last axis: `u * sqrt(n) * (partial sums + |terms|)`, plus any bias.

    Rounding is biased for a term that differs from its neighbour by less than the accumulator can resolve, as in
    constant, sorted and outlier-led input.
    """
    if terms.is_complex():
        terms = terms.abs()
    terms = terms.nan_to_num(0.0, 0.0, 0.0)
    signs = torch.ones(terms.shape[-1], dtype=terms.dtype, device=terms.device)
    signs[1::2] = -1
    # A kernel's lanes each take every k-th term, which undoes the cancelling of alternating signs.
    partial = torch.maximum(terms.cumsum(-1).abs_(), (terms * signs).cumsum(-1).abs_())
    reach = partial.cummax(-1).values if each_prefix else partial.amax(-1, keepdim=True)
    del partial
    size = terms.abs()
    farthest = reach[..., -1:]  # A prefix may be summed from its end, so that its first terms meet its largest sums.
    alike = (size - size.roll(1, -1)).abs_() < 2 * u * farthest
    # Small whole numbers of either sign, which are added exactly, tie all the time.
    alike &= (size != size.round()) | (farthest > size.sum(-1, keepdim=True) / 4)

    def total(values: Tensor) -> Tensor:
        return values.cumsum(-1) if each_prefix else values.sum(-1, keepdim=True)

    count, biased = total(size.sign()), total(torch.minimum(size, u * farthest).mul_(alike))
    if each_prefix:
        biased = torch.minimum(biased, u * reach * total(size.sign().mul_(alike)))
    return u * count.sqrt() * (reach + total(size.square_()).sqrt()) + _BIAS * biased
