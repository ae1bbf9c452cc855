"""Chooses between the portable and the native backward pass. The forward pass is always the portable one."""

import threading
import warnings
from typing import TYPE_CHECKING

from torch import Tensor

from gatedscan.call import Inputs, Settings

if TYPE_CHECKING:
    from gatedscan.portable import Stages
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


def stages(x: Inputs, settings: Settings, d_final: Tensor | None) -> "Stages":
    from gatedscan import portable
    from gatedscan.native import plan

    global _last
    # Without tokens there is nothing for TMA to describe, and the portable scan just hands the state's gradient on.
    if x.v.numel() and _wants_native(x, settings, d_final):
        from gatedscan.native.stages import Stages

        _last = "native"
        return Stages(plan.scan_block(x, settings))
    _last = "portable"
    return portable.Stages()


def _wants_native(x: Inputs, settings: Settings, d_final: Tensor | None) -> bool:
    from gatedscan.native import plan
    from gatedscan.selftest.case import Case

    if settings.backend != "auto":
        return settings.backend == "native"
    if _interpreted() or plan.refusal(x, settings):
        return False
    if not _on_blackwell(x):
        return True
    return _matches_portable(Case.like(x, settings, d_final is not None, plan.scan_block(x, settings)))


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
