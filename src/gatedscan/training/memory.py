"""Refuses a run that cannot fit in the host's memory, where the system would kill it without a word."""

import psutil

from gatedscan.nn.members import MEMBERS
from gatedscan.training.options import Options


def check(options: Options, parameters: int, vocabulary: int) -> None:
    needed, there = least_bytes(options, parameters, vocabulary), psutil.virtual_memory().total
    if needed > there:
        raise ValueError(
            f"these sizes need over {needed / 2**30:,.0f} GiB of memory, and this machine has {there / 2**30:,.0f}; "
            "lower --batch, --length, --width, --depth, --heads or --head-size"
        )


def least_bytes(options: Options, parameters: int, vocabulary: int) -> int:
    """Too low, if anything. A GPU's model is only built on the host, and a full GPU raises an error of its own."""
    if options.device != "cpu":
        return 4 * parameters
    # Numbers that the backward pass keeps for each token. With a decay by channel, most are a chunk's pairs.
    by_channel = MEMBERS[options.member].decay == "key"
    head = options.head_size * (8 + by_channel * 2 * min(options.length, 16))
    token = vocabulary + options.depth * (6 * options.width + options.heads * head)
    return 4 * max(4 * parameters, parameters + options.batch * options.length * token)  # AdamW keeps two moments.
