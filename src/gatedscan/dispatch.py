"""Chooses between the portable and the native kernels."""

import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from gatedscan.call import Inputs, Settings

if TYPE_CHECKING:
    from gatedscan.portable import Passes
    from gatedscan.selftest.case import Case

_last: str | None = None
_matched: dict["Case", bool] = {}
_trying = threading.Lock()


def last_backend() -> str | None:
    """Whose kernels this process's latest backward pass launched: "native" or "portable". None before the first."""
    return _last


def without_kernels(settings: Settings) -> None:
    if settings.backend == "native":
        raise NotImplementedError('backend="native" needs tensors on a Hopper or Blackwell GPU')


def check(x: Inputs, settings: Settings) -> None:
    """Refuses in the forward pass what the backward pass could not do as asked."""
    if settings.backend == "native":
        from gatedscan.native import plan

        if refusal := plan.refusal(x, settings):
            raise NotImplementedError(f'backend="native" needs {refusal}')


def for_forward(x: Inputs, settings: Settings) -> "Passes":
    """Only a backward pass runs the self-test, so Blackwell's forward is native only if that is asked for."""
    return _passes(x, settings, lambda: False)[0]


def kept_shapes(x: Inputs, settings: Settings) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """By the forward pass. No scan's block changes them, and to choose one would tie a graph to the batch's size."""
    return _passes(x, settings, lambda: False, x.v.shape[3])[0].kept_shapes(x, settings)


def for_backward(x: Inputs, settings: Settings, d_final: Tensor | None) -> "Passes":
    def passes_selftest() -> bool:
        from gatedscan.native import plan
        from gatedscan.selftest.case import Case

        return _matches_portable(Case.like(x, settings, d_final is not None, plan.scan_block(x, settings)))

    global _last
    found, _last = _passes(x, settings, passes_selftest)
    return found


def _passes(
    x: Inputs, settings: Settings, trusted: Callable[[], bool], block: int | None = None
) -> tuple["Passes", str]:
    from gatedscan import portable
    from gatedscan.native import plan

    # Without tokens there is nothing for TMA to describe, and the portable scan just hands the state's gradient on.
    if x.v.numel() and _wants_native(x, settings, trusted):
        from gatedscan.native import stages

        return stages.passes(x, plan.scan_block(x, settings) if block is None else block), "native"
    return portable.Stages(), "portable"


def _wants_native(x: Inputs, settings: Settings, trusted: Callable[[], bool]) -> bool:
    from gatedscan.native import plan

    if settings.backend != "auto":
        return settings.backend == "native"
    if _interpreted() or plan.refusal(x, settings):
        return False
    return not _on_blackwell(x) or trusted()


def _interpreted() -> bool:
    """An interpreter in the place of Triton's driver runs the portable kernels, but no Gluon."""
    import triton
    from triton.backends.driver import GPUDriver

    return triton.knobs.runtime.interpret or not isinstance(triton.runtime.driver.active, GPUDriver)


def _on_blackwell(x: Inputs) -> bool:
    from gatedscan.portable import plan

    return plan.gpu(x.q.device).tensor_memory


def _matches_portable(case: "Case") -> bool:
    from gatedscan.selftest import process

    with _trying:
        if case not in _matched:
            fault = process.run("compare", case)["fault"]
            _matched[case] = not fault
            if fault:
                warnings.warn(
                    f"gatedscan uses its portable backward, as the native one's self-test did not pass: {fault}. "
                    "Please send us the report of `gatedscan selftest`.",
                    stacklevel=1,
                )
        return _matched[case]
