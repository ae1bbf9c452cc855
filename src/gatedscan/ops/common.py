"""The arguments that the members share, and those of fla's that they refuse."""

import math
import numbers
import warnings
from typing import Any

import torch
from torch import Tensor

from gatedscan import engine
from gatedscan.call import Backend, Inputs, Settings, count_sequences, state_shape
from gatedscan.checks import check_backend, check_offsets, check_packing, check_shape

Result = tuple[Tensor, Tensor | None]
NormalizedState = tuple[Tensor | None, Tensor | None]

_NORMALIZE_EPSILON = 1e-10
_INSTEAD = {
    "cp_context": "pass each rank's final state to the next as initial_state",
    "gv": "only key channels and whole heads decay",
    "head_first": "tensors are [B, T, H, ...]",
    "return_intermediate_states": "split the sequence, and ask each call for its final state",
    "reverse": "flip the inputs and the output along T",
}


def refuse(**options: Any) -> None:
    """fla's options that we lack are accepted only when they are off."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"gatedscan does not support {name}: {_INSTEAD[name]}")


def run(
    x: Inputs,
    scale: float | None,
    output_final_state: bool,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
    options: dict[str, Any],
    backend: Backend,
    *,
    l2norm: bool = False,
    recurrent: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
) -> Result:
    """The caller has checked all of x but its state. `options` are the keywords that its signature does not name."""
    v_first = _state_layout(state_v_first, options)
    check_backend(backend)
    if scale is not None and not isinstance(scale, numbers.Real | torch.SymFloat):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    if isinstance(scale, float) and not torch.compiler.is_compiling() and not math.isfinite(scale):
        raise ValueError(f"scale is {scale}; it must be finite")
    if cu_seqlens is not None:
        check_packing(cu_seqlens, x.q)
        if isinstance(cu_seqlens_cpu, Tensor) and not torch.compiler.is_compiling() and cu_seqlens_cpu.is_cpu:
            check_offsets("cu_seqlens_cpu", cu_seqlens_cpu, x.q.shape[1])
    scale = x.q.shape[3] ** -0.5 if scale is None else float(scale)
    settings = Settings(cu_seqlens, scale, bool(l2norm), bool(v_first), bool(output_final_state), backend)
    if x.state is not None:
        axes = "[N, HV, V, K]" if v_first else "[N, HV, K, V]"
        check_shape("initial_state", x.state, x.q, axes, state_shape(x, settings))
    return engine.run(x, settings, recurrent)


def _state_layout(state_v_first: bool, options: dict[str, Any]) -> bool:
    for name, value in options.items():
        if name in _INSTEAD:
            refuse(**{name: value})
        elif name != "transpose_state_layout" and not torch.compiler.is_compiling():
            warnings.warn(f"gatedscan has no option {name}, and ignores it", stacklevel=4)  # fla ignores it silently.
    if "transpose_state_layout" not in options:
        return state_v_first
    if state_v_first:
        raise ValueError("transpose_state_layout is fla's old name for state_v_first; pass only state_v_first")
    if not torch.compiler.is_compiling():
        warnings.warn("transpose_state_layout is fla's old name for state_v_first", DeprecationWarning, stacklevel=4)
    return options["transpose_state_layout"]


def linear_attention(
    x: Inputs,
    scale: float | None,
    initial_state: Tensor | NormalizedState | None,
    output_final_state: bool,
    normalize: bool,
    cu_seqlens: Tensor | None,
    backend: Backend,
    recurrent: bool,
) -> tuple[Tensor, Tensor | NormalizedState | None]:
    """The normaliser, q . (the keys so far), is the same recurrence with a value of 1, whose state is their sum."""
    state: Any = initial_state
    paired = normalize and isinstance(state, tuple | list)
    if paired and len(state) != 2:
        raise ValueError(f"initial_state has {len(state)} parts; it must be a tensor, or the pair that a call returned")
    state, key_sum = state if paired else (state, None)
    x = x._replace(state=state)
    output, final = run(x, scale, output_final_state, False, cu_seqlens, {}, backend, recurrent=recurrent)
    if not normalize:
        return output, final
    if key_sum is not None:
        sequences = count_sequences(x.q, cu_seqlens)
        check_shape("initial_state[1]", key_sum, x.q, "[N, 1, HV, K]", (sequences, 1, x.v.shape[2], x.q.shape[3]))
        key_sum = key_sum.movedim(1, 3)
    # The sum of a long sequence's positive keys is past float16's range.
    wide = torch.promote_types(x.v.dtype, torch.float32)
    narrow = wide if x.v.dtype == torch.float16 else x.v.dtype
    ones = Inputs(x.q.to(narrow), x.k.to(narrow), x.v.new_ones(*x.v.shape[:3], 1, dtype=narrow), state=key_sum)
    total, key_sum = run(ones, scale, True, False, cu_seqlens, {}, "portable", recurrent=recurrent)
    assert key_sum is not None
    return (output / (total.to(wide) + _NORMALIZE_EPSILON)).to(output.dtype), (final, key_sum.movedim(3, 1))
