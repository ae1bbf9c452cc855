"""What a layer needs to know of each member, and the names that people call it by."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from gatedscan.ops import chunk, recurrent

Span = Literal["head", "key", "value"]  # A gate has one number for each head, key channel or value channel.


class Member(NamedTuple):
    names: tuple[str, ...]  # The first is the one that we print.
    chunk: Callable[..., Any]
    recurrent: Callable[..., Any]
    decay: Span | None
    gates: Mapping[str, Span]  # the erase and write gates, by their keywords
    options: Mapping[str, bool]


_UNIT_KEYS = {"use_qk_l2norm_in_kernel": True}  # Erasing along a longer key would make the state grow.

MEMBERS = {
    "linear_attn": Member(
        ("Linear attention", "linear"),
        chunk.chunk_linear_attn,
        recurrent.fused_recurrent_linear_attn,
        decay=None,
        gates={},
        options={"normalize": False},
    ),
    "simple_gla": Member(
        ("SSD", "Mamba-2"),
        chunk.chunk_simple_gla,
        recurrent.fused_recurrent_simple_gla,
        decay="head",
        gates={},
        options={},
    ),
    "gla": Member(
        ("GLA", "Gated linear attention"),
        chunk.chunk_gla,
        recurrent.fused_recurrent_gla,
        decay="key",
        gates={},
        options={},
    ),
    "gated_delta_rule": Member(
        ("GDN", "Gated DeltaNet"),
        chunk.chunk_gated_delta_rule,
        recurrent.fused_recurrent_gated_delta_rule,
        decay="head",
        gates={"beta": "head"},
        options=_UNIT_KEYS,
    ),
    "kda": Member(
        ("KDA", "Kimi Delta Attention"),
        chunk.chunk_kda,
        recurrent.fused_recurrent_kda,
        decay="key",
        gates={"beta": "head"},
        options=_UNIT_KEYS,
    ),
    "gdn2": Member(
        ("GDN-2", "Gated DeltaNet-2"),
        chunk.chunk_gdn2,
        recurrent.fused_recurrent_gdn2,
        decay="key",
        gates={"b": "key", "w": "value"},
        options=_UNIT_KEYS,
    ),
}


def member_named(name: str) -> str:
    """The key in MEMBERS. Case, spaces and punctuation do not count."""
    for key, member in MEMBERS.items():
        if isinstance(name, str) and _letters(name) in map(_letters, (key, *member.names)):
            return key
    raise ValueError(f"no member is called {name!r}; choose linear_attn, ssd, gla, gdn, kda or gdn2")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
