"""The two tasks. Each draws batches of tokens, and the target at each place, from the generator that it is given."""

import io
import stat
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

NO_TARGET = -100
SYMBOLS = 64  # Recall has this many keys, and as many values.
TOKENS_A_PAIR = 3


class Batch(NamedTuple):
    tokens: Tensor
    targets: Tensor


class Text:
    """Predict the next byte. The last tenth is held out. Only the windows drawn are read, so any size will do."""

    vocabulary = 256

    def __init__(self, path: Path | None, length: int) -> None:
        self.path, self.window = path, length + 1
        self.manual = _python_manual() if path is None else b""
        self.name = "Python's reference manual" if path is None else str(path)
        with self._open() as source:
            self.size = source.seek(0, io.SEEK_END)
        if self.size < 2 * self.window:
            found = f"has {self.size:,} bytes" if self.size else "is empty"
            raise ValueError(f"{self.name} {found}; --length {length} needs at least {2 * self.window:,} bytes")
        self.split = self.size - max(self.size // 10, self.window)

    def draw(self, rows: int, random: np.random.Generator, held_out: bool = False) -> Batch:
        first, end = (self.split, self.size) if held_out else (0, self.split)
        data = bytearray()
        with self._open() as source:
            for start in random.integers(first, end - self.window, rows, endpoint=True):
                source.seek(start)
                data += source.read(self.window)
        if len(data) < rows * self.window:
            raise ValueError(f"{self.name} no longer has {self.size:,} bytes")
        windows = torch.frombuffer(data, dtype=torch.uint8).view(rows, self.window).long()
        return Batch(windows[:, :-1], windows[:, 1:])

    def _open(self) -> BinaryIO:
        if self.path is None:
            return io.BytesIO(self.manual)
        try:
            mode = self.path.stat().st_mode
            if stat.S_ISDIR(mode):
                raise ValueError(f"{self.name} is a folder; join its files into one")
            if not stat.S_ISREG(mode):
                raise ValueError(f"{self.name} is a pipe or a device; save its bytes to a file")
            return self.path.open("rb")
        except OSError as error:
            raise ValueError(f"cannot read {self.name}: {error.strerror}") from None


class Recall:
    """Pairs of a key and a value, then the keys again in a new order. The target at each of those is its value."""

    vocabulary = 2 * SYMBOLS

    def __init__(self, length: int) -> None:
        self.pairs = length // TOKENS_A_PAIR
        if length % TOKENS_A_PAIR or not 1 <= self.pairs <= SYMBOLS:
            raise ValueError(
                f"--length is {length}; recall takes {TOKENS_A_PAIR} tokens a pair, "
                f"so it must be a multiple of {TOKENS_A_PAIR} up to {TOKENS_A_PAIR * SYMBOLS}"
            )
        self.name = f"recall of {self.pairs} pairs"

    def draw(self, rows: int, random: np.random.Generator, held_out: bool = False) -> Batch:
        """Every draw is new, so those of another generator are held out."""
        keys = random.random((rows, SYMBOLS)).argsort(1)[:, : self.pairs]
        values = SYMBOLS + random.integers(SYMBOLS, size=keys.shape)
        order = random.random(keys.shape).argsort(1)
        shown = np.stack([keys, values], 2).reshape(rows, -1)
        tokens = np.hstack([shown, np.take_along_axis(keys, order, 1)])
        targets = np.hstack([np.full_like(shown, NO_TARGET), np.take_along_axis(values, order, 1)])
        return Batch(torch.from_numpy(tokens), torch.from_numpy(targets))


def _python_manual() -> bytes:
    """What `help()` shows. Its topics quote each other, so each paragraph is kept once, or none would be held out."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph.strip("\n") for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs))).encode()
