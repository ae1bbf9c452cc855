"""Every seeded bug is caught, for its own reason, whatever the schedule."""

import functools
import subprocess

import ptxemu
import pytest
from ptxemu.faults import FAULTS
from triton.backends.nvidia.compiler import get_ptxas

from .kernels import randn, relative_error, scan

WRONG_RESULT = None
# What the hazard says on each architecture that the bug applies to.
ON_BOTH = {
    "no_wait_for_load": "written by TMA .* no wait for its phase",
    "phase_never_flips": "no wait for its phase|no tcgen05.commit with a wait|deadlock|wait for ever",
    "phase_inverted": "no wait for its phase|deadlock|wait for ever",
    "expects_too_few_bytes": "deadlock: .* -4096 bytes",
    "expects_too_many_bytes": "deadlock: .* 0 arrivals and 16 bytes",
    "arrival_count_too_high": "deadlock: .* 1 arrivals and 0 bytes",
    "mbarrier_not_initialised": "no initialised mbarrier",
    "mbarrier_invalidated_in_flight": "invalidates an mbarrier that asynchronous work may yet signal",
    "no_proxy_fence": "no fence.proxy.async",
    "no_barrier_after_shared_stores": "of shared memory, .* no barrier lies between them",
    "no_wait_for_tma_store": "overwrites .* no cp.async.bulk.wait_group",
    "tma_store_wait_leaves_one_more": "overwrites .* no cp.async.bulk.wait_group",
    "no_tma_store_commit": "overwrites .* no cp.async.bulk.wait_group",
    "wrong_swizzle": WRONG_RESULT,
    "wrong_stride_offset": WRONG_RESULT,
    "wrong_start_address": "written by TMA",  # it strays into the next stage, as do wrong_major and wrong_rows
    "wrong_major": "written by TMA",
    "never_accumulates": WRONG_RESULT,
    "tma_coordinates_swapped": WRONG_RESULT,
    "tma_destination_misaligned": "not a multiple of 128",
}
ON_HOPPER = {
    "no_wgmma_fence": "no wgmma.fence",
    "no_wgmma_commit": "reads a register of the wgmma",
    "no_wait_for_wgmma": "reads a register of the wgmma",
}
ON_BLACKWELL = {
    "no_wait_for_mma": "reads column .* no tcgen05.commit with a wait",
    "no_mma_commit": "deadlock: .* 1 arrivals",
    "commit_from_another_warp": "reads column .* no tcgen05.commit with a wait",
    "no_barrier_after_tensor_stores": "of tensor memory .* between warps, a barrier",
    "no_wait_for_tensor_store": "no tcgen05.wait::st",
    "no_wait_for_tensor_load": "no tcgen05.wait::ld",
    "no_fence_before_sync": "a tcgen05.fence is missing",
    "no_fence_after_sync": "a tcgen05.fence is missing",
    "mma_from_every_thread": WRONG_RESULT,
    "tensor_memory_leaked": "never freed",
    "tensor_memory_used_after_free": "is not allocated",
    "allocation_too_small": "is not allocated",
    "allocation_after_relinquish": "allocated after tcgen05.relinquish",
    "another_warps_lanes": "its lanes are",
    "hopper_descriptor_on_blackwell": "wrong fixed field",
    "wrong_operand_type": WRONG_RESULT,
    "wrong_columns": "never written, and element .* comes out NaN",
    "wrong_rows": "written by TMA",
    "accumulates_onto_stale_values": "never written, and element .* comes out NaN",
}
EXPECTED = {90: ON_BOTH | ON_HOPPER, 100: ON_BOTH | ON_BLACKWELL}
CASES = [(arch, name) for arch, faults in EXPECTED.items() for name in faults]


@functools.cache
def clean_run(arch):
    x = randn(1, 3, 64, 64)
    with ptxemu.emulate(arch) as session:
        return x, scan(x, arch), session.kernels[0].asm["ptx"]


@pytest.mark.parametrize("arch", ptxemu.ARCHS)
def test_every_fault_that_applies_is_expected(arch):
    ptx = clean_run(arch)[2]
    assert {name for name, edit in FAULTS.items() if edit(ptx) != ptx} == set(EXPECTED[arch])
    assert set(FAULTS) == {name for _, name in CASES}


@pytest.mark.parametrize(("arch", "name"), CASES)
def test_fault_is_caught(arch, name):
    x, clean, _ = clean_run(arch)
    for schedule in ptxemu.SCHEDULES:
        with ptxemu.emulate(arch, schedule, edit=FAULTS[name]):
            if EXPECTED[arch][name] is WRONG_RESULT:
                assert min(map(relative_error, scan(x, arch), clean)) > 0.1
            else:
                with pytest.raises(ptxemu.Hazard, match=EXPECTED[arch][name]):
                    scan(x, arch)


@pytest.mark.full
@pytest.mark.parametrize(("arch", "name"), CASES)
def test_assembler_accepts_the_fault(arch, name, tmp_path):
    """A bug that ptxas refuses would be no test of the emulator."""
    (tmp_path / "kernel.ptx").write_text(FAULTS[name](clean_run(arch)[2]))
    command = [get_ptxas(arch).path, f"--gpu-name=sm_{arch}a", "kernel.ptx", "-o", "kernel.cubin"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
