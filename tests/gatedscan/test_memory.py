"""What a training step allocates at full size, counted on tensors that hold no data. No kernel runs."""

import weakref
from unittest import mock

import pytest
import torch
from native_support import needs_gluon
from recurrence_support import GPUS, MEMBERS, each, make
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gatedscan.call import Settings
from gatedscan.portable import plan
from gatedscan.portable.launch import Launcher

# fla 0.6.0's peaks in MiB on an H200, at the size below. Its linear attention is its SSD without the gates.
FLA = dict(zip(MEMBERS, (3072, 3072, 6144, 3726, 7192, 8704)))


class Allocations(TorchDispatchMode):
    def __init__(self, inputs):
        super().__init__()
        self.live, self.peak = {x.untyped_storage()._cdata: 0 for x in inputs if x is not None}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        for storage in (y.untyped_storage() for y in tree_leaves(results) if isinstance(y, torch.Tensor)):
            if storage._cdata not in self.live:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.live.values()))
        return results


def peak_mib(member, batch, length):
    from gatedscan.native.stages import passes

    small = make(member, T=1, K=128, V=128, state=False)
    x = each(lambda y: torch.empty(batch, length, 32, *y.shape[3:], dtype=y.dtype, device="meta"), small)
    settings, d_output = Settings(None, 0.1), torch.empty_like(x.v)
    with (
        mock.patch.object(plan, "gpu", lambda _: GPUS[90]),
        mock.patch.object(Launcher, "run", lambda *_, **__: None),
        Allocations([*x, d_output]) as allocations,
    ):
        results = passes(x, 128).forward(x, settings)
        passes(x, 128).backward(x, settings, results[2], d_output, None)
    return allocations.peak / 2**20


@needs_gluon
@pytest.mark.parametrize("member", MEMBERS)
def test_a_step_takes_at_most_three_fifths_of_flas_memory(member):
    results = 4 * 256  # the output, dq, dk and dv
    assert results < peak_mib(member, 4, 8192) <= 0.6 * FLA[member]


@needs_gluon
@pytest.mark.parametrize("member", MEMBERS)
def test_memory_grows_no_faster_than_the_length(member):
    by_token = [peak_mib(member, 1, 2**power) / 2**power for power in range(13, 18)]
    assert by_token == sorted(by_token, reverse=True)
