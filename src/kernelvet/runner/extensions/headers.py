"""Headers that shadow PyTorch's own: the installed text, less what a source does not mention.

Functions are left out by name, so a name has all its overloads or none, and what is missing is a compile error.
"""

from __future__ import annotations

import re
from pathlib import Path

_EMPTIED = (
    *("ATen/Context.h", "ATen/NamedTensor.h", "ATen/NativeFunctions.h", "ATen/ScalarOps.h", "ATen/TensorGeometry.h"),
    *("ATen/TensorIndexing.h", "ATen/TensorUtils.h", "ATen/Version.h", "ATen/core/IListRef.h", "ATen/core/ivalue.h"),
    *("ATen/core/jit_type.h", "torch/library.h", "torch/csrc/api/include/torch/detail/TensorDataContainer.h"),
)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FUNCTION = re.compile(r"^inline [^(\n]*?(?P<name>\w+)\(.*?^\}\n", re.DOTALL | re.MULTILINE)
_METHOD = re.compile(r"^// aten::(?P<operator>\w+).*\ninline .*? Tensor::(?P<name>\w+)\(.*\n.*\n\}\n", re.MULTILINE)
_DECLARATION = re.compile(r"^  \S[^(\n]* (?P<name>\w+)\(.*\) const;\n", re.MULTILINE)
_OPERATOR_HEADER = re.compile(r"^#include <ATen/ops/(?P<name>\w+?)(?:_ops)?\.h>\n", re.MULTILINE)
_MAY_USE_THRUST = re.compile(r"(?i:complex)|\b(?:thrust|cub|cutlass|cute|cooperative_groups)\b|(?<![:\w])cuda(?:::|/)")


def write(folder: Path, installed: Path, source: str) -> None:
    """Fill `folder`, which must come before PyTorch's include folder, `installed`, on the search path."""
    for name, text in _shadows(installed, source).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#pragma once\n#pragma GCC system_header\n{text}", encoding="utf-8")


def _shadows(installed: Path, source: str) -> dict[str, str]:
    def read(name: str) -> str:
        return (installed / name).read_text(encoding="utf-8")

    # Without `at::tensor`, a call of `torch::tensor` cannot fall through to it.
    names = set(re.findall(r"\w+", source)) - {"tensor"}
    body, functions = read("ATen/core/TensorBody.h"), read("ATen/Functions.h")
    by_hand = _DECLARATION.sub("", _METHOD.sub("", body)) + read("ATen/core/TensorBase.h")
    methods = names | _called(by_hand + read("ATen/TensorOperators.h"))
    unused = {match["name"] for match in _METHOD.finditer(body)} - methods
    body = _DECLARATION.sub(lambda m: "" if m["name"] in unused else m[0], _keep(_METHOD, body, methods))
    factories = "torch/csrc/autograd/generated/variable_factories.h"
    shadows = {
        **dict.fromkeys(_EMPTIED, ""),
        "ATen/core/TensorBody.h": body,
        "ATen/MethodOperators.h": _keep(
            _OPERATOR_HEADER, read("ATen/MethodOperators.h"), _roots({m["operator"] for m in _METHOD.finditer(body)})
        ),
        "ATen/Functions.h": _keep(_OPERATOR_HEADER, functions, _roots(names | _called(functions) | {"empty_like"})),
        "ATen/DeviceGuard.h": _FUNCTION.sub(lambda m: "" if "ListRef" in m[0] else m[0], read("ATen/DeviceGuard.h")),
        factories: _keep(_FUNCTION, read(factories), names),
        "torch/csrc/autograd/variable.h": _make_variable(read("torch/csrc/autograd/variable.h"))
        + ("#include <iostream>\n" if names & {"cout", "cerr"} else ""),
        "torch/torch.h": "#include <torch/extension.h>\n",
        "torch/extension.h": _ours("extension.h"),
        "kernelvet/warnings.h": _warning_handler(read("torch/csrc/Exceptions.h")),
    }
    if not _MAY_USE_THRUST.search(source):
        shadows["thrust/complex.h"] = _ours("complex.h")
    return shadows


def _ours(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _keep(pattern: re.Pattern[str], text: str, names: set[str]) -> str:
    return pattern.sub(lambda match: match[0] if match["name"] in names else "", text)


def _called(text: str) -> set[str]:
    return set(re.findall(r"(\w+)\(", _COMMENT.sub("", text)))


def _roots(names: set[str]) -> set[str]:
    """The names of the headers that declare these functions: `add_`, `add_out` and `add_outf` are in add.h."""
    return names | {re.sub(r"^__i?(?=\w+__$)|(?:_symint)?(?:_outf?)?_*$", "", name) for name in names}


def _make_variable(header: str) -> str:
    """What the `torch::` factories end with, for tensors that need no gradient."""
    found: dict[str, str] = {}
    for match in _FUNCTION.finditer(header):
        found.setdefault(match["name"], match[0])
    function = re.sub(r"std::make_unique<AutogradMeta>\([^;]*\)\);", "nullptr);", found["make_variable"])
    return (
        "#include <ATen/core/LegacyTypeDispatch.h>\n"
        "namespace torch::autograd {\nusing Variable = at::Tensor;\n"
        f"namespace impl {{\n{found['is_tensor_stealable']}}}\nstatic {function}}}\n"
    )


def _warning_handler(header: str) -> str:
    """The class that turns TORCH_WARN into a Python warning."""
    (handler,) = re.findall(r"^struct PyWarningHandler \{.*?^\};\n", header, re.DOTALL | re.MULTILINE)
    return f"#include <torch/csrc/Export.h>\nnamespace torch {{\n{handler}}}\n"
