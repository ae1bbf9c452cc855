"""Rewriting a data set's texts as a KernelBench problem and its candidate. Nothing is run."""

from __future__ import annotations

import re

from kernelvet.audit.item import digest
from kernelvet.audit.sources.fields import BadRow
from kernelvet.source import Source, extract_code

# The flags are those that Sakana's archive was built with. Its sources bring their own headers and bindings.
_EXTENSION = """{functional}


from torch.utils.cpp_extension import load_inline

_SOURCE = '''\\
{source}
'''
_extension = load_inline(
    name="extension_{name}",
    cpp_sources=[""],
    cuda_sources=[_SOURCE],
    extra_cuda_cflags=["-O3", "--use_fast_math"],
    no_implicit_headers=True,
)


class ModelNew(Model):
    def forward(self, *args, **kwargs):
        return super().forward(*args, fn=_extension.forward, **kwargs)
"""

_HEURISTICS = r"^from torch\._inductor\.runtime\.triton_heuristics import "
_GRID = """\
def grid(*sizes):  # no longer part of Inductor
    def programs(meta):
        counts = [-(-size // meta.get(axis + "BLOCK", 1)) for axis, size in zip("XYZ", reversed(sizes))]
        if len(counts) == 2:  # CUDA allows 65,535 programs along y; the rest go along z.
            layers = max(1, -(-counts[1] // 65535))
            counts[1:] = -(-counts[1] // layers), layers
        return tuple(counts)

    return programs"""


def as_model(text: str, name: str) -> str:
    """A reference whose class `name` is also its `Model`."""
    code = extract_code(text, name)
    if name == "Model":
        return code
    if Source("reference", code).defines("Model"):
        code = re.sub(r"(?<![\w.])Model\b", "_OtherModel", code)
    return f"{code.rstrip()}\n\n\nclass Model({name}):\n    pass\n"


def with_extension(functional: str, source: str) -> str:
    """A candidate that hands the C++ extension's `forward` to the functional module, in place of PyTorch's code."""
    if not re.search(r"\bfn\s*(?::[^=\n]*)?=", functional):
        raise BadRow("the functional module takes no fn, so the kernel cannot be put into it")
    quoted = source.replace("\\", "\\\\").replace("'''", r"\'\'\'")
    return _EXTENSION.format(functional=functional.rstrip(), source=quoted, name=digest(source)[:16])


def with_grid(text: str) -> str:
    """KernelBook is the output of an older Inductor, and imports a launch helper that PyTorch has since dropped."""
    code = re.sub(_HEURISTICS + r"grid[ \t]*$", _GRID, text, flags=re.MULTILINE)
    if dropped := re.search(_HEURISTICS + r"(?:\([^)]*?|.*?)(\w*grid\w*)", code, re.MULTILINE):
        raise BadRow(f"the candidate imports {dropped[1]} from Inductor, which no longer has it")
    return code
