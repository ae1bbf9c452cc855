"""Parses the text of a TTIR module, printed without locations, into operations, blocks and regions."""

import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernelvet.runner.cpu.state import cannot_run

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_HEAD = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_ATTRIBUTES = re.compile(r"\{[^{}]*\}")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*)|(?<![\w%.$-]))(!tt\.ptr<)?(bf16|f8\w+|[if]\d+)\b")
_SYMBOL = re.compile(r'@("(?:[^"\\]|\\.)*"|[^\s(]+)')


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    element: str  # of the pointee, for a pointer
    pointer: bool

    @property
    def lanes(self) -> int:
        return math.prod(self.shape)


@dataclass
class Op:
    name: str
    text: str  # all that follows the name
    results: list[str]
    operands: list[str]
    types: list[Type]  # in the order printed: the first is usually an operand's and the last the result's
    regions: list[list["Block"]] = field(default_factory=list)

    def attribute(self, name: str, default: str | None = None) -> str:
        found = re.search(rf'\b{name} = (?:array<i\d+: ([^>]*)>|"([^"]*)"|([\w-]+))', self.text)
        if found:
            return found[1] or found[2] or found[3] or ""
        if default is None:
            raise cannot_run(f"{self.name} without {name}")
        return default

    @property
    def keyword(self) -> str:
        """The bare word that comes first, such as a comparison's predicate."""
        return self.text.split()[0].rstrip(",")

    def walk(self) -> Iterator["Op"]:
        yield self
        for region in self.regions:
            for block in region:
                for op in block.ops:
                    yield from op.walk()


@dataclass
class Block:
    label: str = ""
    arguments: list[str] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


def values(text: str) -> list[str]:
    return [sys.intern(name) for name in _VALUE.findall(text)]


def symbol(op: Op) -> str:
    """The function that a `tt.func` defines or a `tt.call` calls."""
    return _SYMBOL.findall(op.text)[0]


def parse(text: str) -> list[Op]:
    """Returns the module's functions."""
    root = Op("", "", [], [], [], [[Block()]])
    open_ops = [root]
    for raw in text.splitlines():
        line = raw.strip()
        if not line or line.startswith(("#", "//")):
            continue
        owner = open_ops[-1]
        if line.startswith("^"):
            header = line.split("//")[0]
            if owner.regions[-1][-1].ops:
                owner.regions[-1].append(Block())
            block = owner.regions[-1][-1]
            block.label, block.arguments = re.split(r"[(:]", header)[0], values(header)
        elif line.startswith("}"):
            if line.endswith("{"):
                owner.regions.append([Block()])
            else:
                owner.types += _types(line)
                open_ops.pop()
        else:
            op = _operation(line)
            owner.regions[-1][-1].ops.append(op)
            if line.endswith("{"):
                op.regions.append([Block()])
                _name_entry_arguments(op)
                open_ops.append(op)
    return [op for op in root.walk() if op.name == "tt.func"]


def _operation(line: str) -> Op:
    head = _HEAD.fullmatch(line)
    if head is None:
        raise cannot_run(line)
    results: list[str] = []
    for result in (head[1] or "").split(","):
        name, _, count = result.strip().partition(":")
        if name:
            results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    bare = _SYMBOL.sub("", _STRING.sub('""', head[3])) if '"' in line or "@" in line else head[3]
    return Op(head[2], head[3], [sys.intern(name) for name in results], values(bare), _types(bare))


def _types(text: str) -> list[Type]:
    return [
        Type(tuple(int(size) for size in shape.split("x") if size), element, bool(pointer))
        for shape, pointer, element in _TYPE.findall(_ATTRIBUTES.sub("", text))
    ]


def _name_entry_arguments(op: Op) -> None:
    """Some operations print their first block's arguments among their own operands."""
    entry, names = op.regions[0][0], op.operands
    if op.name == "tt.func":
        entry.arguments, op.operands = names, []
    elif op.name == "scf.for":
        entry.arguments, op.operands = [names[0], *names[4::2]], names[1:4] + names[5::2]
    elif op.name == "scf.while":
        entry.arguments, op.operands = names[::2], names[1::2]
