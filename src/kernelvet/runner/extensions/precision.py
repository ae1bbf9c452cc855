"""Whether an extension could multiply in TF32. Plain CUDA never does, and PyTorch's functions obey its settings."""

from __future__ import annotations

import re
from typing import Any

from kernelvet.tensors import leaves

_WAYS_THERE = re.compile(
    r'tf32|tfloat|(?<![a-z])(?:w|wg)?mma|tcgen05|cublas|cudnn|cutlass|\bcute\b|Float32MatmulPrecision|#\s*include\s*"',
    re.IGNORECASE,
)


def may_use_tf32(args: Any, kwargs: dict[str, Any]) -> bool:
    """Given the arguments of `load` or `load_inline`. Code that lies in files is not read, so it may."""
    given = [*args[1:], *(value for name, value in kwargs.items() if name != "name")]
    text = "\n".join(part for _, part in leaves(given) if isinstance(part, str))
    inline = "{" in text and not kwargs.get("extra_include_paths")
    return not inline or bool(_WAYS_THERE.search(text))
