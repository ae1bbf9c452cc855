"""fla's `chunk_*` functions, with each autotuner cut to its first configuration. All of them take hours to build."""

import gc
import importlib
import os
from typing import Any

from triton.runtime.autotuner import Autotuner

os.environ.setdefault("FLA_FLASH_QLA", "0")  # Or fla would hand its work to FlashQLA.


def __getattr__(name: str) -> Any:
    if not name.startswith("chunk_"):
        raise AttributeError(name)
    function = getattr(importlib.import_module(f"fla.ops.{name.removeprefix('chunk_')}"), name)
    for thing in gc.get_objects():
        if issubclass(type(thing), Autotuner):
            del thing.configs[1:]
    return function
