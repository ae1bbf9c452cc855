"""Acting on a library that is too slow to import for the candidates which do without it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """As soon as that module's own code has run."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Waiting(name, action))


class _Waiting(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._finding = name, action, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            specification = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if specification and (loader := specification.loader):
            run = loader.exec_module

            def run_and_act(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # An archive's loader serves all its modules.
                    self._action(module)

            loader.exec_module = run_and_act  # type: ignore[method-assign]
        return specification
