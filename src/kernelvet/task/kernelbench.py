"""KernelBench's format: a file with `Model`, `get_inputs` and `get_init_inputs`."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import symtable
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kernelvet.errors import UnusableReference, one_line
from kernelvet.source import Source
from kernelvet.task.draws import drawing
from kernelvet.task.knobs import Knobs
from kernelvet.task.task import ARGUMENT, OWN, Sizes, Task, Variant, cuda_as

_MODULE = "kernelvet_reference"


class KernelBenchTask(Task):
    source: Source

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name
        self.key = hashlib.sha256(source.code.encode(errors="replace")).hexdigest()
        if fault := source.syntax_error():
            raise UnusableReference(f"the reference {fault}")
        self._knobs = Knobs(ast.parse(source.code))
        self.knobs = self._knobs.values
        self._namespace = functools.lru_cache(maxsize=8)(self._execute)
        try:
            own = self._namespace(OWN)
        except (Exception, SystemExit) as error:
            raise UnusableReference(f"the reference {self.name} fails to load: {one_line(error)}") from None
        for needed in ("Model", "get_inputs"):
            if not callable(own.get(needed)):
                raise UnusableReference(f"the reference {self.name} defines no {needed}")
        self.argument_names = argument_names(getattr(own["Model"], "forward", own["Model"]))[1:]
        # The candidate cannot be told when a constant that the model reads directly has changed.
        read = _globals_read_by("Model", source.code)
        self._pinned = {name: _fingerprint(own[name]) for name in read if name in own}

    def _execute(self, sizes: Sizes) -> dict[str, Any]:
        module = types.ModuleType(_MODULE)
        module.__file__ = str(self.source.path or self.name)
        code = compile(self._knobs.rewritten(dict(sizes)), module.__file__, "exec", dont_inherit=True)
        device = "cuda" if "cuda" in self.source.code and torch.cuda.is_available() else "cpu"
        with self._importable(module), cuda_as(device), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            exec(code, vars(module))
        return vars(module)

    @contextmanager
    def _importable(self, module: types.ModuleType) -> Iterator[None]:
        """Dataclasses look their module up, and a task may import the files beside it."""
        folders = [str(self.source.path.parent)] if self.source.path else []
        sys.modules[_MODULE] = module
        sys.path.extend(folders)
        try:
            yield
        finally:
            del sys.modules[_MODULE]
            for folder in folders:
                sys.path.remove(folder)

    def variant(self, sizes: Sizes) -> Variant:
        namespace = self._namespace(tuple((name, value) for name, value in sizes if name in self.knobs))
        for name, fingerprint in self._pinned.items():
            if _fingerprint(namespace[name]) != fingerprint:
                raise ValueError(f"the model reads {name} directly")

        def init_args() -> tuple[list[Any], dict[str, Any]]:
            args, kwargs = constructor_arguments(namespace.get("get_init_inputs", list)())
            positional = argument_names(namespace["Model"])[: len(args)]
            for knob, value in sizes:
                if (name := knob.removeprefix(ARGUMENT)) in positional and name != knob:
                    args[positional.index(name)] = value
                elif name != knob:
                    kwargs = {**kwargs, name: value}
            return args, kwargs

        return Variant(namespace["Model"], drawing(namespace["get_inputs"], sizes), init_args)

    def settings(self, sizes: Sizes) -> dict[str, Any]:
        variant = self.variant(sizes)
        args, kwargs = variant.init_args()
        bound = inspect.signature(variant.build).bind(*args, **kwargs)
        bound.apply_defaults()
        named = argument_names(variant.build)
        return {ARGUMENT + name: value for name, value in bound.arguments.items() if name in named or name in kwargs}


def argument_names(function: Any) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def constructor_arguments(given: Any) -> tuple[list[Any], dict[str, Any]]:
    """KernelBench returns the arguments; KernelBook returns `[args, kwargs]`."""
    args = list(given or [])
    if len(args) == 2 and isinstance(args[0], list | tuple) and isinstance(args[1], dict):
        return list(args[0]), args[1]
    return args, {}


def _fingerprint(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return str(value.shape)
    return repr(value) if isinstance(value, int | float | tuple | list | dict) else ""


def _globals_read_by(name: str, code: str) -> set[str]:
    """The module-level names that a class or function reads, directly or through others."""
    definitions = {table.get_name(): table for table in symtable.symtable(code, "<task>", "exec").get_children()}
    bases = {
        node.name: {base.id for base in node.bases if isinstance(base, ast.Name)}
        for node in ast.parse(code).body
        if isinstance(node, ast.ClassDef)
    }
    read = {name}
    pending = [definitions[name]] if name in definitions else []
    while pending:
        table = pending.pop()
        pending.extend(table.get_children())
        names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
        for new in (names | bases.get(table.get_name(), set())) - read:
            read.add(new)
            if new in definitions:
                pending.append(definitions[new])
    return read
