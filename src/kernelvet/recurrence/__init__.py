"""Contracts for the gated linear recurrence family. They judge any function with flash-linear-attention's signatures.

Only kernelvet's public names are used here, so this is also a model for another library's contracts.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any

import torch

import kernelvet
from kernelvet import Contract, Report, UsageError

__all__ = ["MEMBERS", "check"]

MEMBERS = ("linear_attn", "simple_gla", "gla", "gated_delta_rule", "kda", "gdn2")
_DELTA_RULES = ("gated_delta_rule", "kda", "gdn2")
_LARGEST_HEAD = 256
_CONTRACT = Contract(
    full_size=True,
    sizes={"length": {"include": [1, 63, 64, 65, 1025]}},
    spread={"within_chunks": "within their own chunk of 64 tokens; in gradients, within their own sequence and head"},
)

_CANDIDATE = """\
import torch
from {module} import {name} as function


class ModelNew(torch.nn.Module):
    def forward(self, q, k, v, g, beta, b, w, initial_state, cu_seqlens):
        given = dict({gate}=g, beta=beta, b=b, w=w, initial_state=initial_state, cu_seqlens=cu_seqlens)
        given = {{name: x for name, x in given.items() if x is not None}}
        return function(q, k, v, **given, **{keywords!r})[:{results}]
"""


def check(
    member: str,
    function: Callable[..., Any] | str,
    *,
    packed: bool = False,
    state: bool = True,
    head_size: int | tuple[int, int] = 128,
    keywords: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Hold a function to one member's contract.

    Args:
        member: One of `MEMBERS`.
        function: A function at the top level of an importable module, or its dotted name. Given the name, this
            process does not import it.
        packed: Call it as models do: with `cu_seqlens` and, where fla has them, the L2 norm and grouped value heads.
        state: Give it an initial state, and ask for the final one. Training usually does neither.
        head_size: K and V, or one size for both. Every probe has them.
        keywords: Further arguments for the function, which must not change its result. Literals only.
        options: Those of `kernelvet.check`. `train` is on unless it is given.
    """
    if member not in MEMBERS:
        raise UsageError(f"member is {member!r:.60}; it must be one of {', '.join(MEMBERS)}, as fla names them")
    if taken := options.keys() & {"contract", "entry", "inputs", "workload"}:
        raise UsageError(f"{min(taken)} cannot be given: the member's contract settles it")
    if unknown := options.keys() - inspect.signature(kernelvet.check).parameters.keys():
        raise UsageError(f"{min(unknown)} is no option of a check; give the function's own arguments in keywords")
    name, head = _dotted(function), _head(head_size)
    normalise = bool(packed) and member in _DELTA_RULES
    constants = {
        "MEMBER": member,
        "PACKED": bool(packed),
        "NORMALISE": normalise,
        "STATEFUL": bool(state),
        "HEAD": head,
    }
    if packed:
        constants |= {"sequences": 3, "length": 230, "group": 2 if member in ("gated_delta_rule", "kda") else 1}
    passed = {"output_final_state": bool(state), **_literals(keywords)}
    if normalise:
        passed["use_qk_l2norm_in_kernel"] = True
    if member == "linear_attn":
        passed["normalize"] = False
    module, _, bare = name.rpartition(".")
    gate = "gk" if bare == "fused_recurrent_gla" else "g"
    candidate = _CANDIDATE.format(module=module, name=bare, gate=gate, keywords=passed, results=2 if state else 1)
    report = kernelvet.check(_task(constants), candidate, contract=_CONTRACT, **{"train": True, **options})
    if any(f"cannot import name {bare!r}" in finding.message for finding in report.findings):
        raise UsageError(f"{module} has no function called {bare}")

    own = {"packed": packed, "state": state, "head_size": head_size, "keywords": keywords or {}}
    call = f"kernelvet.recurrence.check({member!r}, {name!r}, " + "".join(f"{k}={v!r}, " for k, v in own.items())
    return _renamed(report, f"the {'packed ' * bool(packed)}{member} contract", name, call, options.get("train", True))


def _task(constants: Mapping[str, Any]) -> str:
    text = resources.files(__name__).joinpath("task.py").read_text(encoding="utf-8")
    for name, value in constants.items():
        text = re.sub(rf"(?m)^{name} = [^#\n]*[^#\s]", f"{name} = {value!r}", text, count=1)
    return text


def _dotted(function: Callable[..., Any] | str) -> str:
    if isinstance(function, str):
        name = function.strip().replace(":", ".")
        if "." not in name or not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"function is {function!r:.80}; a name must be dotted, as in 'fla.ops.kda.chunk_kda'")
        return name
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if module == "__main__" or not callable(function) or getattr(sys.modules.get(module), name, None) is not function:
        raise UsageError(
            f"{function!r:.80} cannot be imported by name; define it at the top level of a module, "
            "and give any further arguments as keywords"
        )
    return f"{module}.{name}"


def _head(size: Any) -> torch.Size:
    pair = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(pair) != 2 or not all(type(side) is int and 1 <= side <= _LARGEST_HEAD for side in pair):
        raise UsageError(f"head_size is {size!r:.60}; it must be a number from 1 to {_LARGEST_HEAD}, or a pair (K, V)")
    return torch.Size(pair)


def _literals(keywords: Mapping[str, Any] | None) -> dict[str, Any]:
    """They are written into the candidate's source."""
    try:
        return dict(**ast.literal_eval(repr(dict(keywords or {}))))
    except (ValueError, TypeError, SyntaxError):
        raise UsageError(
            f"keywords is {keywords!r:.80}; it must map names to numbers, text, None or booleans"
        ) from None


def _renamed(report: Report, reference: str, candidate: str, call: str, train: bool) -> Report:
    """The report in the caller's terms, who has seen neither source."""

    def replay(line: str) -> str:
        line = line.replace(f" contract={_CONTRACT!r},", "" if train else " train=False,").replace(" train=True,", "")
        return call + line.removeprefix("kernelvet.check(reference, candidate, ")

    gates = {
        name: dataclasses.replace(
            gate, findings=[dataclasses.replace(f, replay=f.replay and replay(f.replay)) for f in gate.findings]
        )
        for name, gate in report.gates.items()
    }
    return dataclasses.replace(report, reference=reference, candidate=candidate, gates=gates)
