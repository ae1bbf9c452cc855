"""Finding the integers in a task file that may be sizes, and rewriting them."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Mapping
from typing import cast

_INPUT_FUNCTIONS = ("get_inputs", "get_init_inputs")
_SHAPED = frozenset(
    {"rand", "randn", "randint", "randperm", "ones", "zeros", "empty", "full", "eye", "arange", "view", "reshape"}
)


class Knobs:
    """Module-level integers are knobs by name. Literal sizes in the input functions are knobs by value."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.values: dict[str, int] = {}
        self.sites: dict[tuple[int, int], str] = {}
        for statement in tree.body:
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
                target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
                for name, node, value in _named_integers(target, statement.value):
                    self._add(name, node, value, least=1)
            elif isinstance(statement, ast.FunctionDef) and statement.name in _INPUT_FUNCTIONS:
                for node, value in _literal_sizes(statement):
                    self._add(f"size {value}", node, value, least=2)

    def _add(self, name: str, node: ast.expr, value: int, least: int) -> None:
        if value >= least:
            self.values[name] = value
            self.sites[node.lineno, node.col_offset] = name

    def rewritten(self, changes: Mapping[str, int]) -> ast.Module:
        sites = {site: changes[name] for site, name in self.sites.items() if name in changes}

        class Rewrite(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                if isinstance(node, ast.expr) and (node.lineno, node.col_offset) in sites and _integer(node):
                    return ast.copy_location(ast.Constant(sites[node.lineno, node.col_offset]), node)
                return self.generic_visit(node)

        body = [
            statement if isinstance(statement, ast.ClassDef) else Rewrite().visit(copy.deepcopy(statement))
            for statement in self.tree.body
        ]
        return ast.Module(cast("list[ast.stmt]", body), type_ignores=[])


def _integer(node: ast.expr) -> int | None:
    """The value of a literal such as `4096` or `2 ** 12`."""
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if isinstance(node, ast.BinOp):
        left, right = _integer(node.left), _integer(node.right)
        if left is None or right is None:
            return None
        if isinstance(node.op, ast.Mult):
            return left * right
        if isinstance(node.op, ast.Add):
            return left + right
        if isinstance(node.op, ast.Pow | ast.LShift) and 0 <= right < 64:
            return left**right if isinstance(node.op, ast.Pow) else left << right
    return None


def _named_integers(target: ast.expr, value: ast.expr, suffix: str = "") -> Iterator[tuple[str, ast.expr, int]]:
    if isinstance(target, ast.Tuple | ast.List) and isinstance(value, ast.Tuple | ast.List):
        for inner_target, inner_value in zip(target.elts, value.elts):
            yield from _named_integers(inner_target, inner_value)
    elif isinstance(target, ast.Name):
        if isinstance(value, ast.Tuple | ast.List):
            for index, item in enumerate(value.elts):
                yield from _named_integers(target, item, f"{suffix}[{index}]")
        elif isinstance(value, ast.Dict):
            for key, item in zip(value.keys, value.values):
                yield from _named_integers(target, item, f"{suffix}[{ast.unparse(key) if key else ''}]")
        elif (number := _integer(value)) is not None:
            yield target.id + suffix, value, number


def _literal_sizes(function: ast.FunctionDef) -> Iterator[tuple[ast.expr, int]]:
    """Integers that are assigned, returned or passed as a shape; not those in arithmetic or `dim=`."""

    def within(node: ast.expr | None) -> Iterator[tuple[ast.expr, int]]:
        if isinstance(node, ast.Tuple | ast.List | ast.Dict):
            for item in node.values if isinstance(node, ast.Dict) else node.elts:
                yield from within(item)
        elif node is not None and (number := _integer(node)) is not None:
            yield node, number

    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.Return):
            yield from within(node.value)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _SHAPED:
            for argument in [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "size")]:
                yield from within(argument)
