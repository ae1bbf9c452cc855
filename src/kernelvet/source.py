"""Reading Python source as people and models really hand it over."""

from __future__ import annotations

import ast
import codecs
import os
import re
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path

from kernelvet.errors import UsageError

MAX_BYTES = 2 * 2**20

_FENCE = re.compile(
    r"^[ \t]*(?P<fence>`{3,}|~{3,})[ \t]*(?P<language>[\w+#-]*)[^\n`]*\n(?P<code>.*?)(?:(?P=fence)`*[ \t]*$|\Z)",
    re.MULTILINE | re.DOTALL,
)
_FENCE_AFTER_PROSE = re.compile(r"(?<=[^\s`])[ \t]*(?=```(?:python|py)\d?[ \t]*$)", re.MULTILINE | re.IGNORECASE)
_PYTHON = ("", "python", "python3", "py", "triton", "pytorch")


@dataclass(frozen=True)
class Source:
    name: str  # the path as the user gave it, or a label
    code: str
    path: Path | None = None

    def syntax_error(self) -> str | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(self.code, self.name, "exec", dont_inherit=True)
        except SyntaxError as error:
            return f"{self.name}, line {error.lineno}: syntax error: {error.msg}"
        except (ValueError, RecursionError, MemoryError) as error:
            return f"{self.name} cannot be parsed: {error or 'it is nested too deeply'}"
        return None

    def defines(self, name: str) -> bool:
        return name in _bound(_parse(self.code))


def read_source(given: str | os.PathLike[str], role: str, entry: str) -> Source:
    """Read a file, or take source text, and keep the code that defines `entry`."""
    if isinstance(given, str) and "\n" in given:
        if len(given) > MAX_BYTES:
            raise UsageError(f"the {role} has {len(given):,} characters; the limit is {MAX_BYTES:,}")
        return Source(f"<{role}>", extract_code(given, entry))
    return Source(str(given), extract_code(read_text(given, role), entry), Path(given).resolve())


def read_text(given: str | os.PathLike[str], role: str) -> str:
    try:
        with Path(given).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise UsageError(f"the {role} file {given} does not exist") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"the {role} file {given} cannot be read: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"the {role} file {given} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    text = _decode(data)
    if "\0" in text:
        raise UsageError(f"the {role} file {given} is not text")
    return text


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def unfenced(text: str) -> str:
    """A data file's text, from inside its Markdown fence if it has one."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")
    fenced = re.search(r"^ *(?:```|~~~).*\n((?s:.*?))^ *(?:```|~~~)", text, re.MULTILINE)
    return fenced[1] if fenced else text


def extract_code(text: str, entry: str) -> str:
    """The text itself if it is Python; else the last fenced block that defines `entry`, after the blocks it needs."""
    code = _extract(text, entry)
    # Code copied from a web page is often indented with no-break spaces.
    return code if _parse(code) or "\xa0" not in text else _extract(text.replace("\xa0", " "), entry)


def _extract(text: str, entry: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    for whole in (text, textwrap.dedent(text)):
        if _parse(whole) is not None:
            return whole
    answer = text.rpartition("</think>")[2]
    blocks = _blocks(answer)
    if not blocks and entry in _bound(_parse(textwrap.dedent(answer))):
        return textwrap.dedent(answer)
    blocks = blocks or _blocks(text)
    if not blocks:
        return text
    defining = re.compile(rf"^(?:class|def)\s+{re.escape(entry)}\b|^{re.escape(entry)}\s*=", re.MULTILINE)
    chosen = max((index for index, block in enumerate(blocks) if defining.search(block)), default=len(blocks) - 1)
    return _with_needed_blocks(blocks, chosen)


def _blocks(text: str) -> list[str]:
    matches = _FENCE.finditer(_FENCE_AFTER_PROSE.sub("\n", text))
    return [textwrap.dedent(match["code"]) for match in matches if match["language"].lower() in _PYTHON]


def _with_needed_blocks(blocks: list[str], chosen: int) -> str:
    """A reply may give the imports, the kernel and the model in separate blocks."""
    code = blocks[chosen]
    for block in reversed(blocks[:chosen]):
        tree = _parse(code)
        if tree is None:
            break
        missing = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _bound(tree, nested=True)
        if missing & _bound(_parse(block)):
            code = f"{block}\n{code}"
    return code


def _parse(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _bound(tree: ast.Module | None, nested: bool = False) -> set[str]:
    """The names that a module binds at its top level or, with `nested`, anywhere."""
    names: set[str] = set()
    pending: list[ast.AST] = [tree] if tree else []
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
            if not nested:
                continue
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        pending.extend(ast.iter_child_nodes(node))
    return names
