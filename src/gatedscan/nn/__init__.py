"""A layer for every member, and a small language model made of them. docs/training.md is the manual."""

from gatedscan.nn.layer import Cache, RecurrentLayer
from gatedscan.nn.model import LanguageModel

__all__ = ["Cache", "LanguageModel", "RecurrentLayer"]
