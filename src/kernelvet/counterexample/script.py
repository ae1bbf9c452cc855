"""The stand-alone script: `show.py` without the parts that a counterexample does not need. No data is put into it.

The files `show_*.py` are never imported. Each holds definitions that join those of `show.py`, or replace them.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any, Literal

from kernelvet.counterexample.record import Fault, Run

Shown = Literal["pass", "build", "own_kernel", "every_call"]

_OPTIONAL = re.compile(r"(run|fault)\['(\w+)'\]( is not None)?")
_TYPING_NOTE = re.compile(r" +# type: ignore.*")
_DOCSTRING = re.compile(r'\A""".*?"""', re.DOTALL)


def script_for(run: Run, fault: Fault) -> str:
    text = _read("show.py")
    if run.repeat or run.far:
        text = _joined(text, _read("show_large.py"))
    if run.busy_stream:
        text = _joined(text, _read("show_stream.py"))
    if fault.interpreted:
        text = _joined(text, _read("show_strays.py"))
    return _pruned(text, {"run": vars(run), "fault": vars(fault)})


def script_on_own_inputs(shows: Shown) -> str:
    """It stores no input, and learns of the candidate from `candidate.py` and a `verdict.json` beside it."""
    parts = [_read(f"show_{name}.py") for name in ("task", "launches", shows)]
    text = _DOCSTRING.sub(lambda _: f'"""{ast.get_docstring(ast.parse(parts[-1]), False)}"""', _read("show.py"))
    return _pruned(functools.reduce(_joined, parts, text), {"run": {}, "fault": {"triton": True}})


def _read(name: str) -> str:
    return _TYPING_NOTE.sub("", resources.files(__package__).joinpath(name).read_text("utf-8"))


def _joined(text: str, part: str) -> str:
    """The part's definitions go before the script's last statement, which runs it."""
    added = [node for node in ast.parse(part).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names = {node.name for node in added}
    text = _without(text, [node for node in ast.parse(text).body if _defined(node) & names])
    lines, last = text.splitlines(True), ast.parse(text).body[-1].lineno - 1
    return "".join([*lines[:last], *part.splitlines(True)[added[0].lineno - 1 :], "\n\n", *lines[last:]])


def _pruned(text: str, fields: Mapping[str, Mapping[str, Any]]) -> str:
    while unneeded := list(_unneeded(ast.parse(text), fields)):
        text = _without(text, unneeded)
    return re.sub(r"\n{4,}", "\n\n\n", text)


def _without(text: str, nodes: list[ast.stmt]) -> str:
    dropped = {number for node in nodes for number in range(node.lineno, (node.end_lineno or 0) + 1)}
    return "".join(line for number, line in enumerate(text.splitlines(True), start=1) if number not in dropped)


def _unneeded(tree: ast.Module, fields: Mapping[str, Mapping[str, Any]]) -> Iterator[ast.stmt]:
    """An `if` on a field that is empty, and whatever is then left unused."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and (match := _OPTIONAL.fullmatch(ast.unparse(node.test))):
            value = fields[match[1]].get(match[2])
            if value is None or not (match[3] or value):
                yield node
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    yield from (node for node in tree.body if (names := _defined(node)) and not names & used)


def _defined(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign):
        return {ast.unparse(node.targets[0])}
    return {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else set()
