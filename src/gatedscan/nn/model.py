"""An example language model: an embedding, blocks of a recurrent layer and a perceptron, and a head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gatedscan.nn.layer import NORM_EPSILON, Cache, RecurrentLayer, check_sizes


class LanguageModel(nn.Module):
    """`layer` holds RecurrentLayer's other arguments: heads, key_size, value_size, conv_size and backend."""

    def __init__(self, member: str, width: int, depth: int = 2, vocabulary: int = 256, **layer: Any) -> None:
        super().__init__()
        check_sizes(width=width, depth=depth, vocabulary=vocabulary)
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(_Block(RecurrentLayer(member, width, **layer)) for _ in range(depth))
        self.norm = nn.RMSNorm(width, NORM_EPSILON)
        self.head = nn.Linear(width, vocabulary, bias=False)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)

    def forward(
        self,
        tokens: Tensor,
        cache: Sequence[Cache] | None = None,
        cu_seqlens: Tensor | None = None,
        output_cache: bool = False,
    ) -> tuple[Tensor, list[Cache] | None]:
        """Logits of [B, T, vocabulary] for tokens of [B, T], and each layer's cache if one was given or asked for."""
        if tokens.dim() != 2 or tokens.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"tokens is {tokens.dtype} of shape {list(tokens.shape)}; it must be int64 of [B, T]")
        if cache is not None and len(cache) != len(self.blocks):
            raise ValueError(f"cache has {len(cache)} entries; it must have one for each of {len(self.blocks)} layers")
        x, kept = self.embedding(tokens), []
        for index, block in enumerate(self.blocks):
            x, new = block(x, None if cache is None else cache[index], cu_seqlens, output_cache)
            kept.append(new)
        return self.head(self.norm(x)), kept if output_cache or cache is not None else None

    @torch.no_grad()
    def generate(self, prompt: Tensor, count: int, cu_seqlens: Tensor | None = None) -> Tensor:
        """The next `count` tokens of each sequence, [N, count], each the likeliest. Pack prompts of unequal lengths."""
        check_sizes(count=count)
        logits, cache = self(prompt, cu_seqlens=cu_seqlens, output_cache=True)
        if not prompt.shape[1] or (cu_seqlens is not None and (cu_seqlens.diff() < 1).any()):
            raise ValueError("a prompt is empty; each needs at least one token")
        chosen = [(logits[:, -1] if cu_seqlens is None else logits[0, cu_seqlens[1:] - 1]).argmax(1, keepdim=True)]
        while len(chosen) < count:
            logits, cache = self(chosen[-1], cache)
            chosen.append(logits.argmax(2))
        return torch.cat(chosen, 1)


class _Block(nn.Module):
    def __init__(self, layer: RecurrentLayer) -> None:
        super().__init__()
        width = layer.width
        self.norm, self.layer = nn.RMSNorm(width, NORM_EPSILON), layer
        self.perceptron = nn.Sequential(
            nn.RMSNorm(width, NORM_EPSILON),
            nn.Linear(width, 2 * width, bias=False),
            nn.SiLU(),
            nn.Linear(2 * width, width, bias=False),
        )

    def forward(
        self, x: Tensor, cache: Cache | None, cu_seqlens: Tensor | None, output_cache: bool
    ) -> tuple[Tensor, Cache | None]:
        mixed, cache = self.layer(self.norm(x), cache, cu_seqlens, output_cache)
        x = x + mixed
        return x + self.perceptron(x), cache
