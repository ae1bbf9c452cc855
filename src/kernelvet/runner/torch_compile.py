"""A candidate that uses `torch.compile`. Others must not pay the seconds that importing Dynamo takes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch


class TorchCompile:
    def __init__(self) -> None:
        self._called = False

    @property
    def _used(self) -> bool:
        return self._called or "torch._inductor.compile_fx" in sys.modules

    def watch(self, compiling: Callable[[], AbstractContextManager[None]]) -> None:
        """Dynamo and Inductor then work inside `compiling`."""
        compile_lazily, stack = torch.compile, ExitStack()

        @functools.wraps(compile_lazily)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not self._called:
                from torch._dynamo.callback import callback_handler

                self._called = True
                callback_handler.register_start_callback(lambda *_: stack.enter_context(compiling()))
                callback_handler.register_end_callback(lambda *_: stack.close())
            return compile_lazily(*args, **kwargs)

        torch.compile = watched  # type: ignore[assignment]

    def eagerly(self) -> AbstractContextManager[Any]:
        """Inductor's launches are out of sight, so what they write would pass for the candidate's own work."""
        return torch.compiler.set_stance("force_eager") if self._used else nullcontext()

    def forget(self) -> None:
        """After a few shapes Dynamo gives a function up and runs it eagerly, which a test of one shape never sees."""
        if self._used:
            torch._dynamo.reset_code_caches()
