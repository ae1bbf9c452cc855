"""Single edits to a Triton candidate, and a sample of them that depends only on the seed."""

from __future__ import annotations

import ast
import copy
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

_TO_16_BITS = (".to(tl.float16)", ".to(tl.bfloat16)")
_NEIGHBOURS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">"}
_OTHER_FILLS = {"0": ["1"], "0.0": ["1.0"], "1.0": ["0.0"], "-float('inf')": ["0.0", "-1e4", "-3.4e38"]}


@dataclass(frozen=True)
class Mutant:
    case: str  # task/case
    operator: str
    line: int
    before: str
    after: str
    source: str

    @property
    def id(self) -> str:
        return f"{self.case}/{self.operator}/{hashlib.sha256(self.source.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Site:
    node: ast.AST
    parents: tuple[ast.AST, ...]  # the outermost first

    @property
    def kernel(self) -> ast.FunctionDef | None:
        functions = (parent for parent in self.parents if isinstance(parent, ast.FunctionDef))
        return next((f for f in functions if "triton.jit" in map(ast.unparse, f.decorator_list)), None)

    @property
    def in_loop(self) -> bool:
        return any(isinstance(parent, ast.For) for parent in self.parents)


# Yields the code that may take the place of the site's node.
Operator = Callable[[Site], Iterator[str]]
OPERATORS: dict[str, tuple[Operator, bool]] = {}


def operator(on_host: bool = False) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS[function.__name__] = function, on_host
        return function

    return register


def _text(node: ast.AST) -> str:
    return f"({ast.unparse(node)})"


def _calls(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in names


def _without(call: ast.Call, *keywords: str) -> Iterator[str]:
    if any(keyword.arg == keywords[0] for keyword in call.keywords):
        yield ast.unparse(ast.Call(call.func, call.args, [k for k in call.keywords if k.arg not in keywords]))


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _scalars(kernel: ast.FunctionDef) -> set[str]:
    return {arg.arg for arg in kernel.args.args if not arg.annotation and not arg.arg.endswith("_ptr")}


def _is_address(node: ast.AST) -> bool:
    while isinstance(node, ast.BinOp):
        node = node.left
    return isinstance(node, ast.Name) and node.id.endswith("_ptr")


def _strides(kernel: ast.FunctionDef) -> list[str]:
    """The scalar arguments that addresses are made from."""
    return sorted(_scalars(kernel) & {name for n in ast.walk(kernel) if _is_address(n) for name in _names(n)})


def _renamed(node: ast.AST, names: dict[str, str]) -> str:
    node = copy.deepcopy(node)
    for part in ast.walk(node):
        if isinstance(part, ast.Name):
            part.id = names.get(part.id, part.id)
    return ast.unparse(node)


def _cast(node: ast.AST, dtype: str) -> Iterator[str]:
    """What `node` casts to this dtype, if it is such a cast."""
    match node:
        case ast.Call(ast.Attribute(value, "to"), [target]) if ast.unparse(target) == dtype:
            yield _text(value)


@operator()
def mask_dropped(site: Site) -> Iterator[str]:
    if _calls(site.node, "tl.load", "tl.store"):
        yield from _without(site.node, "mask", "other")


@operator()
def mask_term_dropped(site: Site) -> Iterator[str]:
    match site.node:
        case ast.BinOp(ast.BinOp(op=ast.BitAnd()) as left, ast.BitAnd()):
            yield ast.unparse(left)
        case ast.BinOp(left, ast.BitAnd(), right):
            yield from map(ast.unparse, (left, right))


@operator()
def bound_off_by_one(site: Site) -> Iterator[str]:
    match site.node:
        case ast.Compare(left, [relation], [right]) if type(relation) in _NEIGHBOURS:
            yield f"{_text(left)} {_NEIGHBOURS[type(relation)]} {_text(right)}"


@operator()
def count_off_by_one(site: Site) -> Iterator[str]:
    match site.node:
        case ast.BinOp(left, ast.Div(), ast.Name(count)) if count in _scalars(site.kernel):
            yield from (f"{_text(left)} / ({count} {sign} 1)" for sign in "+-")
        case ast.Call(ast.Name("range"), args):
            start, stop, *step = map(_text, [ast.Constant(0), *args] if len(args) == 1 else args)
            for ends in ((f"{start} + 1", stop), (start, f"{stop} - 1"), (start, f"{stop} + 1")):
                yield f"range({', '.join([*ends, *step])})"


@operator()
def wrong_fill(site: Site) -> Iterator[str]:
    """What masked lanes read, a running value starts at, or a `where` puts in."""
    parent = site.parents[-1]
    padding = isinstance(parent, ast.keyword) and parent.arg == "other"
    if padding or (_calls(parent, "tl.full", "tl.where") and site.node in parent.args[1:]):
        yield from _OTHER_FILLS.get(ast.unparse(site.node), [])


@operator()
def narrow_accumulator(site: Site) -> Iterator[str]:
    """A loop's variable cannot change its dtype, so it is rounded at each step."""
    for narrow in _TO_16_BITS:
        match site.node:
            case ast.AugAssign(ast.Name(total), ast.Add(), term) if site.in_loop:
                yield f"{total} = ({total} + {_text(term)}){narrow}.to({total}.dtype)"
            case ast.Assign([ast.Name(total)], value) if site.in_loop and total in _names(value):
                if any(isinstance(n, ast.Add) or _calls(n, "tl.dot") for n in ast.walk(value)):
                    yield f"{total} = {_text(value)}{narrow}.to({total}.dtype)"
            case ast.Call(function, [terms, axis]) if _calls(site.node, "tl.sum", "tl.cumsum"):
                yield f"{ast.unparse(function)}({_text(terms)}{narrow}, {_text(axis)}).to(tl.float32)"


@operator()
def narrow_operand(site: Site) -> Iterator[str]:
    for value in _cast(site.node, "tl.float32"):
        yield from (f"{value}{narrow}.to(tl.float32)" for narrow in _TO_16_BITS)


@operator()
def upcast_dropped(site: Site) -> Iterator[str]:
    yield from _cast(site.node, "tl.float32")


@operator()
def int64_dropped(site: Site) -> Iterator[str]:
    yield from _cast(site.node, "tl.int64")


@operator()
def swapped_strides(site: Site) -> Iterator[str]:
    """Two strides of one address change places, or one gives way to another of the kernel's."""
    if isinstance(site.node, ast.BinOp) and _is_address(site.node) and not _is_address(site.parents[-1]):
        used = _names(site.node)
        for first, second in itertools.permutations(_strides(site.kernel), 2):
            if first in used:
                yield _renamed(site.node, {first: second, second: first})


@operator()
def stride_ignored(site: Site) -> Iterator[str]:
    match site.node:
        case ast.BinOp(index, ast.Mult(), ast.Name(stride)) if stride in _strides(site.kernel):
            if not any(stride in _names(n) for n in ast.walk(site.kernel) if isinstance(n, ast.Compare)):
                yield ast.unparse(index)


@operator()
def nan_dropped(site: Site) -> Iterator[str]:
    match site.node:
        case ast.Call(_, [ast.Compare(_, [ast.Lt() | ast.Gt() as relation], [limit]), chosen, other]):
            if _calls(site.node, "tl.where") and _number(limit) == _number(chosen):
                extreme = "maximum" if isinstance(relation, ast.Lt) else "minimum"
                yield f"tl.{extreme}({_text(other)}, {_text(chosen)})"
        case ast.Call():
            yield from _without(site.node, "propagate_nan")
        case ast.Compare(left, [ast.NotEq()], [right]) if _text(left) == _text(right):
            yield f"{_text(left)} < {_text(left)}"


def _number(node: ast.AST) -> str:
    return ast.unparse(node).removesuffix(".0")


@operator()
def guard_dropped(site: Site) -> Iterator[str]:
    """A `where` always takes a branch that is not a constant, or a maximum is not subtracted."""
    match site.node:
        case ast.Call(_, [_, *branches]) if _calls(site.node, "tl.where"):
            yield from (ast.unparse(branch) for branch in branches if _names(branch) - {"float"})
        case ast.BinOp(left, ast.Sub(), right) if _calls(right, "tl.max"):
            yield ast.unparse(left)


@operator()
def term_dropped(site: Site) -> Iterator[str]:
    """A named factor or addend leaves a stored value or a root, as a weight, a bias or an epsilon would."""
    steps = zip(site.parents, (*site.parents[1:], site.node))
    if any((_calls(a, "tl.store") and b is a.args[1]) or _calls(a, "tl.sqrt", "tl.rsqrt") for a, b in steps):
        match site.node:
            case ast.BinOp(left, ast.Add() | ast.Mult(), ast.Name()):
                yield ast.unparse(left)


@operator()
def constant_rounded(site: Site) -> Iterator[str]:
    match site.node:
        case ast.Constant(float(value)) if float(f"{value:.3g}") != value:
            yield repr(float(f"{value:.3g}"))


@operator(on_host=True)
def contiguous_dropped(site: Site) -> Iterator[str]:
    match site.node:
        case ast.Call(ast.Attribute(value, "contiguous"), []):
            yield ast.unparse(value)


@operator(on_host=True)
def cdiv_floored(site: Site) -> Iterator[str]:
    if _calls(site.node, "triton.cdiv", "tl.cdiv", "cdiv"):
        yield " // ".join(map(_text, site.node.args))


@operator(on_host=True)
def block_capped(site: Site) -> Iterator[str]:
    if _calls(site.node, "triton.next_power_of_2"):
        yield f"min({ast.unparse(site.node)}, 2048)"


def _sites(node: ast.AST, parents: tuple[ast.AST, ...] = ()) -> Iterator[Site]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr | ast.stmt):
            yield Site(child, (*parents, node))
        yield from _sites(child, (*parents, node))


def _spliced(source: str, node: ast.AST, code: str) -> str:
    lines = source.encode().splitlines(keepends=True)
    head = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    tail = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    return head.decode() + (f"({code})" if isinstance(node, ast.expr) else code) + tail.decode()


def mutants(case: str, source: str) -> Iterator[Mutant]:
    """Every distinct single edit."""
    tree = ast.parse(source)
    seen = {ast.dump(tree)}
    for site in _sites(tree):
        for name, (edit, on_host) in OPERATORS.items():
            for code in edit(site) if on_host or site.kernel else ():
                after = ast.unparse(ast.parse(code))
                mutated = _spliced(source, site.node, after)
                if (key := ast.dump(ast.parse(mutated))) not in seen:
                    seen.add(key)
                    yield Mutant(case, name, site.node.lineno, ast.unparse(site.node), after, mutated)


def sample(population: Iterable[Mutant], count: int, seed: int) -> list[Mutant]:
    """The operators take turns until each runs out. A larger sample begins with the smaller one."""
    queues: dict[str, list[Mutant]] = {name: [] for name in OPERATORS}
    for mutant in sorted(population, key=lambda m: hashlib.sha256(f"{seed} {m.id}".encode()).digest()):
        queues[mutant.operator].append(mutant)
    return [mutant for turn in itertools.zip_longest(*queues.values()) for mutant in turn if mutant][:count]
