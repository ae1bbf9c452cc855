"""Rewards for models that write kernels. `kernelvet.adapters` fits them to verl and TRL."""

from kernelvet.rewards.ladder import Ladder
from kernelvet.rewards.reward import Reward, Score

__all__ = ["Ladder", "Reward", "Score"]
