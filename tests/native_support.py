"""Ways to run the native kernels: on a GPU, or as PTX in the emulator."""

import contextlib
from unittest import mock

import pytest
import torch
import triton
from recurrence_support import GPUS, interpreted

from gatedscan import dispatch
from gatedscan.native import plan

needs_gluon = pytest.mark.skipif(
    not triton.__version__.startswith(f"{plan.TRITON}."), reason=f"the native kernels need Triton {plan.TRITON}"
)


def skip_unless_native_serves():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs a Hopper or Blackwell GPU")


def large(kernels):
    """Those of the scans, the chunk stage and the sweeps. The others make only a warp's small products."""
    return [kernel for kernel in kernels if not kernel.name.endswith("matrices")]


def backward_passes(kernels):
    """How many ran both of their stages natively, or followed a native forward sweep with three of their own."""
    swept = sum(kernel.name == "native_sweep" for kernel in kernels) // 4
    return swept + min(
        sum(kernel.name.endswith(stage) for kernel in kernels) for stage in ("reverse_scan", "gradients")
    )


def with_native(emulated=True, pytorch=True):
    """Adds to the ways in which a test that takes `device` runs: native on a GPU, and sm_100's PTX in the emulator."""
    ways = [*["pytorch"] * pytorch, "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
    ways.append(pytest.param("native", marks=[pytest.mark.gpu, needs_gluon]))
    ways += [pytest.param("emulated", marks=[pytest.mark.full, needs_gluon])] if emulated else []
    return pytest.mark.parametrize("device", ways, indirect=True)


@contextlib.contextmanager
def emulated(arch=100, multiprocessors=2, **options):
    """The portable kernels are interpreted, and the native ones emulated. Few programs take many chunks each."""
    import ptxemu

    with (
        mock.patch.dict(GPUS, {arch: GPUS[arch]._replace(multiprocessors=multiprocessors)}),
        interpreted(arch),
        ptxemu.emulate(arch, **options) as session,
    ):
        yield session


@pytest.fixture(
    name="device", params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.full)]
)
def native_device(request):
    """Imported, it takes the place of conftest's `device`: a GPU that the native kernels serve, or the emulator."""
    if request.param == "cuda":
        skip_unless_native_serves()
        yield "cuda"
    else:
        with emulated():
            yield "cpu"


@contextlib.contextmanager
def by_default(backend):
    """What `backend="auto"` stands for. It is an error if the native backward is asked for and never runs.

    So a test that would skip itself must do so in an earlier fixture.
    """
    choices = []

    def choose(x, settings, trusted):
        dispatch.check(x, settings._replace(backend=backend))
        choices.append(backend)
        return backend == "native"

    with mock.patch.object(dispatch, "_wants_native", choose):
        yield
    assert choices or backend == "portable"


# A program in place of the self-test's own, whose GPU is the emulator. Times are taken with a clock that counts calls.
EMULATED_TRIALS = """
import itertools, native_support
from gatedscan.selftest import process, trials
trials.sweeps.SEGMENT = 128
trials.TIMED.update(batch=1, tokens=3, heads=1)
trials._milliseconds = lambda work, clock=itertools.count(1): work() and next(clock)
with native_support.emulated(edit={edit}):
    process.serve()
"""
