"""The stored form of one kernel's result: the check's JSON, with ids and the other judgements."""

from __future__ import annotations

from typing import Any

from kernelvet.audit.item import BadItem, Item

FORMAT = 1
PAPER_GATES = ("CMP-01", "CMP-03", "ORD-01", "ORD-02", "ORD-03", "PRC-01", "PRC-02", "EXC-01", "EXC-02", "RES-01")

Row = dict[str, Any]


def identity(item: Item) -> Row:
    about = {"problem": item.problem, "accepted": item.accepted, "sha256": item.hashes}
    return {"format": FORMAT, "id": item.id} | about | ({"recorded": item.recorded} if item.recorded else {})


def identified(row: Row, item: Item) -> Row:
    """With what the source says of the kernel now."""
    return {name: value for name, value in row.items() if name != "recorded"} | identity(item)


def error_row(item: Item | BadItem, error: str) -> Row:
    """For a row that cannot be read, or whose reference is unusable. It has no verdict and counts in no rate."""
    return (identity(item) if isinstance(item, Item) else {"format": FORMAT, "id": item.id}) | {"error": error}
