"""A seeded model, its data and its optimiser, one step at a time."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch.utils.deterministic
from torch import Tensor

from gatedscan.nn import LanguageModel
from gatedscan.training.options import Options
from gatedscan.training.tasks import NO_TARGET, Batch, Recall, Text

_WARM_UP = 0.1  # of the steps
_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0
_HELD_OUT_TOKENS = 2**14
_HELD_OUT_BATCHES = 64
_PROMPT_BYTES, _SAMPLE_BYTES = 24, 56


class Trainer:
    """The weights and the batches are drawn on the CPU, so a seed gives every device the same start."""

    def __init__(self, options: Options, task: Text | Recall) -> None:
        self.options, self.task, self.steps = options, task, 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(options.seed)
            self.model = _model(options, task.vocabulary).to(options.device)
        self.random = np.random.default_rng([0, options.seed])
        matrices = [module.weight for module in self.model.modules() if isinstance(module, torch.nn.Linear)]
        others = [weight for weight in self.model.parameters() if not any(weight is matrix for matrix in matrices)]
        groups = [{"params": matrices, "weight_decay": _WEIGHT_DECAY}, {"params": others, "weight_decay": 0}]
        self.optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), foreach=True)

    def step(self) -> float:
        """Returns the batch's loss. If that or a gradient is not finite, raises and leaves the weights as they were."""
        for group in self.optimiser.param_groups:
            group["lr"] = self._learning_rate()
        self.optimiser.zero_grad()
        with _repeatable():
            loss, _ = self._score(self.task.draw(self.options.batch, self.random))
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM)
            value = _finite("the loss", loss)
            _finite("the gradient", norm)
            self.optimiser.step()
        if self.options.device == "cuda":
            torch.cuda.synchronize()  # so that whoever times a step times all of it
        self.steps += 1
        return value

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """The loss, and the share of targets that were the likeliest token, on draws that no seed trains on."""
        rows, random = self.options.batch, _held_out()
        count = min(math.ceil(_HELD_OUT_TOKENS / (rows * self.options.length)), _HELD_OUT_BATCHES)
        with _repeatable():
            scores = [torch.stack(self._score(self.task.draw(rows, random, held_out=True))) for _ in range(count)]
        loss, accuracy = torch.stack(scores).mean(0)
        return {"loss": _finite("the held-out loss", loss), "accuracy": accuracy.item()}

    def sample(self) -> dict[str, str]:
        """Some held-out text, and how the model goes on from it."""
        prompt = self.task.draw(1, _held_out(), held_out=True).tokens[:, :_PROMPT_BYTES]
        with self._precision():
            continued = self.model.generate(prompt.to(self.options.device), _SAMPLE_BYTES)
        parts = {"prompt": prompt, "continued": continued}
        return {name: bytes(tokens[0].tolist()).decode(errors="replace") for name, tokens in parts.items()}

    def digest(self) -> str:
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            digest.update(weight.detach().cpu().numpy().tobytes())
        return digest.hexdigest()

    def _score(self, batch: Batch) -> tuple[Tensor, Tensor]:
        tokens, targets = (x.to(self.options.device) for x in batch)
        with self._precision():
            logits, _ = self.model(tokens)
        # On a GPU, cross_entropy sums with atomics if the logits have more than two axes.
        logits, targets = logits.flatten(0, 1).float(), targets.flatten()
        accuracy = (logits.argmax(1) == targets).sum() / (targets != NO_TARGET).sum()
        return F.cross_entropy(logits, targets, ignore_index=NO_TARGET), accuracy

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.options.device, torch.bfloat16, enabled=self.options.dtype == "bfloat16")

    def _learning_rate(self) -> float:
        """A straight line up, and another down towards 0."""
        steps = self.options.steps
        rising = math.ceil(_WARM_UP * steps)
        return self.options.learning_rate * min((self.steps + 1) / rising, (steps - self.steps) / (steps - rising + 1))


def count_parameters(options: Options, vocabulary: int) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in _model(options, vocabulary).parameters())


def _model(options: Options, vocabulary: int) -> LanguageModel:
    layer = {"heads": options.heads, "key_size": options.head_size, "backend": options.backend}
    return LanguageModel(options.member, options.width, options.depth, vocabulary, **layer)


def _held_out() -> np.random.Generator:
    return np.random.default_rng([1, 0])


def _finite(name: str, value: Tensor) -> float:
    if not math.isfinite(number := value.item()):
        raise FloatingPointError(f"{name} is {number}")
    return number


@contextlib.contextmanager
def _repeatable() -> Iterator[None]:
    """Asks PyTorch for an embedding gradient without atomics, but not to fill each new tensor, which is slow."""
    memory: Any = torch.utils.deterministic
    was = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    filled = memory.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=True)
    memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was[0], warn_only=was[1])
        memory.fill_uninitialized_memory = filled
