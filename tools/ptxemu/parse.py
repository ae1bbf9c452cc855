"""Reads the one kernel of a PTX module into instructions, labels and register declarations."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from ptxemu.errors import Unsupported

_COMMENT = re.compile(r"//[^\n]*")
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)")
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
_ITEM = re.compile(
    r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|\.loc\s(?P<location>[^\n]*)|(?P<statement>[^;]*);)",
)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([^\s\[{]+)(.*)", re.DOTALL)
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_DECLARED = re.compile(r"([%\w$]+)(?:<(\d+)>)?")

Scopes = tuple[int, ...]  # the blocks in braces around a statement, innermost first


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    guard: str | None
    scopes: Scopes
    text: str
    line: int
    source: str

    def __str__(self) -> str:
        text = re.sub(r"\{([^,{}]+),(?:[^,{}]+,){3,}([^,{}]+)\}", r"{\1, ...,\2}", " ".join(self.text.split()))
        return f"PTX line {self.line} `{text}`" + (f" ({self.source})" if self.source else "")


@dataclass
class Entry:
    """A kernel. Labels, jump tables and registers are keyed by the scope that declares them and by their name."""

    name: str
    parameters: list[str]
    threads: int
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[tuple[int, str], int] = field(default_factory=dict)
    jump_tables: dict[str, list[str]] = field(default_factory=dict)
    register_bits: dict[tuple[int, str], int] = field(default_factory=dict)


def parse(ptx: str) -> Entry:
    text = _COMMENT.sub("", ptx)
    headers = list(_ENTRY.finditer(text))
    if len(headers) != 1:
        raise Unsupported(f"the PTX must hold one .entry, not {len(headers)}")
    name, parameters, directives = headers[0].groups()
    threads = re.search(r"\.reqntid\s+(\d+)", directives)
    if threads is None or "cluster" in directives:
        raise Unsupported(f"{name} must give .reqntid and use no clusters")
    names = [parameter.split()[-1].partition("[")[0] for parameter in parameters.split(",") if parameter.strip()]
    entry = Entry(name, names, int(threads[1]))
    _read_body(entry, text, headers[0].end())
    return entry


def _read_body(entry: Entry, text: str, position: int) -> None:
    files = {number: PurePath(path).name for number, path in _FILE.findall(text)}
    scopes: Scopes = ()
    line, counted, source, label = 1, 0, "", ""
    while item := _ITEM.match(text, position):
        position = item.end()
        if item["brace"] == "{":
            scopes = (position, *scopes)
        elif item["brace"]:
            scopes = scopes[1:]
            if not scopes:
                return
        elif item["label"]:
            label = item["label"]
            entry.labels[scopes[0], label] = len(entry.instructions)
        elif item["location"]:
            file, source_line = item["location"].split()[:2]
            source = f"{files.get(file, file)}:{source_line}"
        elif statement := item["statement"]:
            start = item.start("statement")
            line, counted = line + text.count("\n", counted, start), start
            if statement.startswith("."):
                _read_directive(entry, statement, scopes[0], label)
            elif parts := _INSTRUCTION.match(statement):
                guard, opcode, operands = parts.groups()
                instruction = Instruction(opcode, OPERAND.findall(operands), guard, scopes, statement, line, source)
                entry.instructions.append(instruction)
    raise Unsupported(f"the body of {entry.name} does not end")


def _read_directive(entry: Entry, statement: str, scope: int, label: str) -> None:
    if declaration := re.match(r"\.reg\s*\.(pred|[a-z]+(\d+)(x2)?)\s(.*)", statement, re.DOTALL):
        _, width, pair, names = declaration.groups()
        bits = int(width or 1) * (2 if pair else 1)
        for name, count in _DECLARED.findall(names):
            for suffix in range(int(count)) if count else [""]:
                entry.register_bits[scope, f"{name}{suffix}"] = bits
    elif statement.startswith(".branchtargets"):
        entry.jump_tables[label] = statement.replace(",", " ").split()[1:]
    elif not statement.startswith(".pragma"):
        raise Unsupported(f"the directive `{statement}`")
