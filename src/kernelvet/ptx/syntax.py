"""Reading PTX text into functions and instructions. What cannot be read is passed over: judging syntax is for ptxas."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"?', re.DOTALL)
_NAME = re.compile(r"(?<![\w.:$%])[%$A-Za-z_][\w$]*")
_TARGET = re.compile(r"\.target\s+sm_(\d{1,4})([a-z]?)")
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"\n]*)"')
_HEADER = re.compile(r"\.(entry|func)\b\s*(?:\([^(){};]*\)\s*)?([\w$%]*)([^{;]*)([{;]?)")
_SHARED = re.compile(r"(\.extern\s+)?(?<![\w.])\.shared\s([^;]*)")
_STATEMENT = re.compile(
    r"""\s*(?:
        (?P<brace>[{}])
      | \.loc\s+(?P<file>\d+)\s+(?P<place>\d+)[^\n]*
      | (?P<label>[\w$%]+)\s*:(?!:)
      | (?P<directive>\.[^;]*);?
      | (?:@\s*(?P<negated>!?)\s*(?P<guard>[\w$%]+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*);?
      | [^;{}]+ | ; | \Z
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\{[^}]*\}?|\[[^\]]*\]?|\([^)]*\)?|[^,\s][^,]*")
_NO_RESULT = frozenset(["bra", "brx", "ret", "exit", "trap", "nanosleep", "setmaxnreg", "pmevent", "stackrestore"])
_MOST_THREADS = 1024
_DEEPEST_SCOPE = 64


@dataclass(eq=False)
class Instruction:
    index: int  # within its function
    line: int
    opcode: str
    text: str  # of its operands, in which the registers of nested scopes have been given names of their own
    guard: str | None  # as an operand: "%p1" or "!%p1"
    source: tuple[str, str] | None  # the file's number and the line, by the latest `.loc`
    targets: list[int] = field(default_factory=list)  # of a branch

    @cached_property
    def parts(self) -> list[str]:
        return self.opcode.split(".")

    @cached_property
    def operands(self) -> list[str]:
        return ["".join(operand.split()) for operand in _OPERAND.findall(self.text)]

    @property
    def name(self) -> str:
        """Such as `tcgen05.alloc`."""
        return ".".join(self.parts[:2])

    def operand(self, position: int) -> str:
        return self.operands[position] if -len(self.operands) <= position < len(self.operands) else ""

    def qualifier(self, key: str) -> str | None:
        """ "f16" for the key "kind", if the opcode has `.kind::f16`."""
        return next((part[len(key) + 2 :] for part in self.parts if part.startswith(f"{key}::")), None)

    def results(self) -> list[str]:
        """The registers that it writes."""
        first = _OPERAND.search(self.text)
        if not first or first[0][0] == "[" or self.opcode.partition(".")[0] in _NO_RESULT:
            return []
        if self.opcode.startswith("tcgen05.dealloc") or (self.opcode.startswith("bar") and ".red" not in self.opcode):
            return []
        return _NAME.findall(first[0])


@dataclass(frozen=True)
class Variable:
    """In shared memory."""

    name: str
    size: int  # 0 for dynamic shared memory
    alignment: int


@dataclass
class Function:
    name: str
    line: int
    is_kernel: bool
    block: tuple[int, ...] | None  # by `.reqntid`
    most_threads: int
    instructions: list[Instruction] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)  # those that it names
    complete: bool = True  # its body ends, and every branch's target was found


@dataclass
class Module:
    arch: int | None
    suffix: str  # "a" for sm_100a
    functions: list[Function]
    files: dict[str, str]


@dataclass
class _Scope:
    parent: _Scope | None
    renamed: dict[str, str]
    number: int
    depth: int
    labels: dict[str, int] = field(default_factory=dict)
    tables: dict[str, list[str]] = field(default_factory=dict)

    def rename(self, text: str) -> str:
        def own(match: re.Match[str]) -> str:
            name = match[0]
            return self.renamed.get(name, name)

        return _NAME.sub(own, text) if self.renamed else text

    def declare(self, directive: str) -> None:
        for name, count in re.findall(r"(?<![\w.$%<])([%$A-Za-z_][\w$]*)(?:\s*<(\d{1,3})>)?", directive):
            for register in [f"{name}{number}" for number in range(int(count))] if count else [name]:
                self.renamed[register] = f"{register}$in{self.number}"

    def find(self, label: str) -> _Scope | None:
        scope: _Scope | None = self
        while scope and label not in scope.labels:
            scope = scope.parent
        return scope


def parse(ptx: str) -> Module:
    ptx = ptx.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", " ")
    text = _COMMENT_OR_STRING.sub(lambda match: " " + "\n" * match[0].count("\n"), ptx)
    target = _TARGET.search(text)
    module = Module(int(target[1]) if target else None, target[2] if target else "", [], dict(_FILE.findall(ptx)))
    outer: dict[str, Variable] = {}
    position, line = 0, 1
    while header := _HEADER.search(text, position):
        outer.update(_variables(text[position : header.start()]))
        line += text.count("\n", position, header.start())
        position = header.end()
        if header[4] == "{":
            function = _function(header, line)
            position = _read_body(function, text, position, line + header[0].count("\n"))
            body = text[header.end() : position]
            inner = _variables(body)
            names = dict.fromkeys(_NAME.findall(_SHARED.sub("", body)))
            function.variables = [inner.get(name) or outer[name] for name in names if name in inner or name in outer]
            module.functions.append(function)
        line += text.count("\n", header.start(), position)
    return module


def _function(header: re.Match[str], line: int) -> Function:
    required, most = (_extents(directive, header[3]) for directive in ("reqntid", "maxntid"))
    x, y, z = required or most or (_MOST_THREADS, 1, 1)
    return Function(header[2], line, header[1] == "entry", required, x * y * z)


def _extents(directive: str, header: str) -> tuple[int, ...] | None:
    match = re.search(rf"\.{directive}\s+(\d{{1,5}})(?:\s*,\s*(\d{{1,5}}))?(?:\s*,\s*(\d{{1,5}}))?", header)
    if not match:
        return None
    x, y, z = (int(extent) for extent in match.groups("1"))
    return (x, y, z) if 0 < x * y * z <= _MOST_THREADS else None


def _variables(text: str) -> dict[str, Variable]:
    found = {}
    for extern, declaration in _SHARED.findall(text):
        element = re.search(r"\.[bsuf](8|16|32|64|128)\b", declaration)
        vector = re.search(r"\.v([248])\b", declaration)
        aligned = re.search(r"\.align\s+([1-9]\d{0,5})\b", declaration)
        width = (int(element[1]) // 8 if element else 1) * (int(vector[1]) if vector else 1)
        for declarator in declaration.split(","):
            if name := _NAME.search(declarator):
                size = 0 if extern else width
                for extent in re.findall(r"\[\s*(\d{0,12})\]", declarator)[:8]:
                    size *= int(extent or 0)
                found[name[0]] = Variable(name[0], size, int(aligned[1]) if aligned else width)
    return found


def _read_body(function: Function, text: str, start: int, line: int) -> int:
    """Returns where the body ends."""
    instructions = function.instructions
    scope = _Scope(None, {}, 0, 0)
    branches: list[tuple[Instruction, _Scope]] = []
    source, label, counted = None, "", start
    for match in _STATEMENT.finditer(text, start):
        if opcode := match["opcode"]:
            line += text.count("\n", counted, match.start("opcode"))
            counted = match.start("opcode")
            guard = match["guard"] and match["negated"] + scope.rename(match["guard"])
            instructions.append(
                Instruction(len(instructions), line, opcode, scope.rename(match["operands"]), guard, source)
            )
            if opcode.startswith(("bra", "brx")):
                branches.append((instructions[-1], scope))
        elif match["place"]:
            source = match["file"], match["place"]
        elif match["label"]:
            label = match["label"]
            scope.labels[label] = len(instructions)
        elif directive := match["directive"]:
            if directive.startswith(".branchtargets"):
                scope.tables[label] = _NAME.findall(directive)
            elif directive.startswith(".reg") and scope.parent:
                scope.declare(directive)
        elif match["brace"] == "{":
            if scope.depth == _DEEPEST_SCOPE:
                break
            scope = _Scope(scope, dict(scope.renamed), match.end(), scope.depth + 1)
        elif match["brace"]:
            if scope.parent is None:
                function.complete = all([_resolve(*branch) for branch in branches])
                return match.end()
            scope = scope.parent
    function.complete = False
    return len(text)


def _resolve(branch: Instruction, scope: _Scope) -> bool:
    labels = [branch.operand(-1)]
    if branch.opcode.startswith("brx"):
        owner = scope.find(labels[0])
        labels = owner.tables.get(labels[0], []) if owner else []
    branch.targets = [owner.labels[label] for label in labels if (owner := scope.find(label))]
    return 0 < len(branch.targets) == len(labels)
