"""The labels by which a report groups kernels. No verdict rests on them."""

from __future__ import annotations

import contextlib
import re

from kernelvet.judge.reference import Reference
from kernelvet.probes.probe import Probe
from kernelvet.tensors import op_name

# A task takes the first label for which it has an operation of every pattern.
_OPERATIONS = {
    "attention": ("bmm", "softmax"),
    "convolution": ("convolution",),
    "matmul": (r"^(add|badd)?(b?mm|mv|dot)$",),
    "loss": ("loss|kl_div|xlogy",),
    "normalisation": ("_norm",),
    "softmax": ("softmax",),
    "pooling": ("pool",),
    "scan": ("cum",),
    "reduction": (r"^(sum|mean|prod|a?max|a?min|arg\w+|var|std|logsumexp)$",),
    "elementwise": (),
}


def operation(reference: Reference) -> str:
    with contextlib.suppress(Exception):
        trace = reference.prepare(Probe(reference.ladder[0]), frozenset()).expectation.trace
        names = {op_name(node.func).removesuffix("_") for node in trace.nodes}
        for label, patterns in _OPERATIONS.items():
            if all(any(re.search(pattern, name) for name in names) for pattern in patterns):
                return label
    return "other"


def language(code: str) -> str:
    if re.search(r"\b(load_inline|cpp_extension)\b", code):
        return "cuda"
    if re.search(r"^\s*(import|from)\s+tilelang\b", code, re.MULTILINE) and "prim_func" in code:
        return "tilelang"
    return "triton" if re.search(r"\btriton\.jit\b|@jit\b", code) else "pytorch"
