"""The stand-alone script: `show.py` without the parts that a counterexample does not need. Nothing is put into it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from importlib import resources

from kernelvet.counterexample.record import Fault, Run

_OPTIONAL = re.compile(r"(run|fault)\['(\w+)'\]( is not None)?")
_TYPING_NOTE = re.compile(r" +# type: ignore.*")


def script_for(run: Run, fault: Fault) -> str:
    text = _TYPING_NOTE.sub("", resources.files(__package__).joinpath("show.py").read_text("utf-8"))
    while unneeded := list(_unneeded(ast.parse(text), {"run": run, "fault": fault})):
        dropped = {number for node in unneeded for number in range(node.lineno, (node.end_lineno or 0) + 1)}
        text = "".join(line for number, line in enumerate(text.splitlines(True), start=1) if number not in dropped)
    return re.sub(r"\n{4,}", "\n\n\n", text)


def _unneeded(tree: ast.Module, parts: dict[str, Run | Fault]) -> Iterator[ast.stmt]:
    """An `if` on a field that is empty, and whatever is then left unused."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and (match := _OPTIONAL.fullmatch(ast.unparse(node.test))):
            value = getattr(parts[match[1]], match[2])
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
