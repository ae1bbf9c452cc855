"""Which functions of which models are replaced, and the replacing.

A layer looks these names up in its module at each call, so models that are already loaded follow too.
"""

import importlib
import importlib.util
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

from torch import nn

from gatedscan.huggingface import delta_rules, mamba2

# Layers of earlier releases may hold on to the function that they found when they were built.
_OLDEST = (5, 17)

_GATED_DELTA_NET = {
    "torch_chunk_gated_delta_rule": delta_rules.chunk_gated_delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rules.recurrent_gated_delta_rule,
}
_KDA = {
    "chunk_kimi_delta_attention": delta_rules.chunk_kda,
    "recurrent_kimi_delta_attention": delta_rules.recurrent_kda,
}
_MAMBA2: dict[str, Callable[..., Any]] = {
    "mamba2_chunk_scan": mamba2.chunk_scan,
    "mamba2_selective_state_update": mamba2.state_update,
    "mamba2_split_conv1d_scan_combined": mamba2.decline_fused_layer,
}
STAND_INS: dict[str, dict[str, Callable[..., Any]]] = {
    "bailing_hybrid": _KDA,
    "bamba": _MAMBA2,
    "falcon_h1": _MAMBA2,
    "glm5_next": _KDA,
    "granitemoehybrid": _MAMBA2,
    "kimi_linear": _KDA,
    "lara_mini": _GATED_DELTA_NET,
    "mamba2": _MAMBA2,
    "nemotron_h": _MAMBA2,
    "olmo_hybrid": _GATED_DELTA_NET,
    "qwen3_5": _GATED_DELTA_NET,
    "qwen3_5_moe": _GATED_DELTA_NET,
    "qwen3_next": _GATED_DELTA_NET,
    "qwen4": _GATED_DELTA_NET,
    "qwen4_exp": _GATED_DELTA_NET,
    "qwen4_moe": _GATED_DELTA_NET,
    "zamba2": _MAMBA2,
}


class Patch:
    """`models` names the models that use gatedscan. Leaving a `with` block calls `undo`."""

    def __init__(self, models: tuple[str, ...], replaced: list[tuple[object, str, Any]]) -> None:
        self.models = models
        self._replaced = replaced

    def undo(self) -> None:
        """Puts back what this call replaced. An earlier call's patch stays."""
        while self._replaced:
            holder, name, original = self._replaced.pop()
            if original is None:
                delattr(holder, name)
            else:
                setattr(holder, name, original)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Patch(models={self.models})"


def patch_transformers() -> Patch:
    """Makes transformers' Gated DeltaNet, KDA and Mamba-2 models train, prefill and decode through gatedscan.

    It holds for the whole process, for models loaded before or after. A second call changes nothing.
    """
    modules = _modules(_version())
    replaced = []
    for model, module in modules.items():
        for function, stand_in in STAND_INS[model].items():
            holder, name = _place(module, function)
            if (original := vars(holder).get(name)) is not stand_in:
                replaced.append((holder, name, original))
                setattr(holder, name, stand_in)
    return Patch(tuple(modules), replaced)


def _place(module: ModuleType, name: str) -> tuple[object, str]:
    """The `kernels` package wraps each function in an nn.Module, which must stay for a model to be unpickled."""
    function = getattr(module, name)
    return (function, "forward") if isinstance(function, nn.Module) else (module, name)


def _version() -> str:
    advice = "pip install 'transformers>={}.{}'".format(*_OLDEST)
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(f"patch_transformers needs transformers: {advice}", name="transformers")
    version: str = importlib.import_module("transformers").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise ImportError(f"transformers {version} is too old for patch_transformers: {advice}")
    return version


def _modules(version: str) -> dict[str, ModuleType]:
    """The models that this release has, with all their functions under the names that we know."""
    modules, lacking = {}, []
    for model, stand_ins in STAND_INS.items():
        if importlib.util.find_spec(f"transformers.models.{model}") is None:
            continue
        module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
        if missing := [name for name in stand_ins if not hasattr(module, name)]:
            lacking.append(f"{model} has no {missing[0]}")
        else:
            modules[model] = module
    if not modules:
        cause = lacking[0] if lacking else "it has none of the models"
        raise ImportError(f"gatedscan finds nothing to replace in transformers {version}: {cause}")
    if lacking:
        warnings.warn(f"gatedscan leaves models of transformers {version} alone: {'; '.join(lacking)}", stacklevel=3)
    return modules
