"""Which extensions may be built lean: those to which the missing headers can make no silent difference."""

from __future__ import annotations

import re
from typing import Any

_FLAGS = ("extra_cflags", "extra_cuda_cflags")
_PLAIN_ARGUMENTS = {"name", "cpp_sources", "cuda_sources", "functions", "with_cuda", "extra_ldflags", *_FLAGS}
_CHANGES_HOW_HEADERS_READ = re.compile(r"(?:^|[\s=,'\"])(?:@|--?(?:[DUIWi]|std|fno-|pedantic|pre-|(?:un)?define|opti))")

_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|//[^\n]*|/\*.*?\*/""", re.DOTALL)
_INCLUDE = re.compile(r"#\s*include\s*(\S+)")
_PYTORCHS = re.compile(r"<(?:torch|ATen|caffe2|pybind11|fmt|THC)/")
_KNOWN = re.compile(
    r"<(?:torch/(?:extension|torch|types)|ATen/(?:ATen|Dispatch|AccumulateType|cuda/CUDAContext|cuda/Exceptions))\.h>"
)
_NEEDS_EVERYTHING = re.compile(
    r"\busing\s+namespace\s+(?!nvcuda\b|cooperative_groups\b)"  # Names may clash with those that are left out.
    r"|\bnamespace\s+(?:at|c10|torch|std)\b"
    r"|\b(?:[DV]?LOG|D?CHECK|TENSOR|py|pybind11|PYBIND11_\w+|TORCH_LIBRARY\w*|requires_grad(?!\(false\)))\b"
    r"|#\s*(?:el)?if.*\b(?:AT|C10|CAFFE2?|FMT|TORCH)_"
    r"|\b(?:torch|at)::(?:nn|autograd|indexing|jit|native|fft|special|tensor|cat|stack)\b|\.index(?:_put_)?\("
)


def sources(arguments: dict[str, Any]) -> list[str]:
    """The C++ file and the CUDA file, without comments."""
    parts = [arguments.get(name) or "" for name in ("cpp_sources", "cuda_sources")]
    texts = [(part if isinstance(part, str) else "\n".join(part)).replace("\\\n", "") for part in parts]
    return [_STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text) for text in texts]


def fits(arguments: dict[str, Any]) -> bool:
    """`arguments` are those of `load_inline` that differ from their defaults."""
    others = arguments.keys() - _PLAIN_ARGUMENTS
    if others - {"extra_include_paths"} or arguments.get("extra_include_paths") or not arguments.get("functions"):
        return False
    if any(_CHANGES_HOW_HEADERS_READ.search(flag) for name in _FLAGS for flag in arguments.get(name, ())):
        return False
    return all(_includes_plainly(text) and not _NEEDS_EVERYTHING.search(text) for text in sources(arguments))


def _includes_plainly(text: str) -> bool:
    """A macro or a declaration that comes before one of PyTorch's headers may break a part that is left out."""
    for header in set(_INCLUDE.findall(text)):
        before = _INCLUDE.sub("", text[: text.index(header) + len(header)]).strip()
        if not header.startswith("<") or (_PYTORCHS.match(header) and (before or not _KNOWN.match(header))):
            return False
    return True
