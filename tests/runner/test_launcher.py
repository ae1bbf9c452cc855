"""The common launcher must hand the driver the very bytes that Triton's own would. A mock driver records them."""

import ctypes
import os
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st

from kernelvet.runner import launcher

MOCK = """
#include <string.h>
int sizes[64], count, grid[3]; char seen[512];
int cuCtxGetCurrent(void **context) { *context = seen; return 0; }
int cuPointerGetAttribute(long *out, int attribute, long pointer) { *out = pointer; return 0; }
int cuLaunchKernelEx(int *config, void *function, void **parameters, void **extra) {
    memcpy(grid, config, sizeof grid);
    for (int i = 0; i < count; i++) memcpy(seen + 8 * i, parameters[i], sizes[i]);
    return 0;
}
void cuGetErrorString() {} void cuDeviceGet() {} void cuDevicePrimaryCtxRetain() {} void cuCtxSetCurrent() {}
void cuFuncSetAttribute() {}
"""


class OnDevice(torch.Tensor):
    is_cuda = True


@seed(0)
@given(st.integers(-(2**31), 2**31 - 1), st.floats(width=32, allow_nan=False))
def test_words_hold_the_values(number, real):
    row = launcher.words(["i32", "constexpr", "fp32", "i64"], [number, "any", real, number])
    data = struct.pack(f"<{launcher.WORDS}Q", *row)
    assert struct.unpack_from("<i4xf4xq", data) == (number, real, number)
    assert not any(row[3:])


@pytest.mark.parametrize(
    ("kinds", "arguments"),
    [
        (["*fp32"], [torch.ones(1)]),  # Triton refuses a host tensor in its own words.
        (["i32"], [2**31]),
        (["fp16"], [1.0]),
        ([("i32", "i32")], [(1, 2)]),
        (["i32"], []),
        (["i32"] * 63, [2] * 63),
    ],
)
def test_unusual_arguments_get_their_own_launcher(kinds, arguments):
    assert launcher.words(kinds, arguments) is None


def compare_with_triton():
    from triton.backends.nvidia import driver

    mock = ctypes.CDLL("libcuda.so.1")
    ours = SimpleNamespace(launcher_cls=driver.CudaLauncher)
    launcher.share(ours, lambda build: build)
    if ours.launcher_cls is driver.CudaLauncher:
        sys.exit(77)
    kinds = ["*fp16", "i32", "constexpr", "fp32", "u1", "i64", "fp32"]
    arguments = [torch.ones(3).as_subclass(OnDevice), -7, 1, 0.1, True, -(2**40), 1e300]
    (ctypes.c_int * 64).in_dll(mock, "sizes")[:8] = [8, 4, 4, 1, 8, 4, 8, 8]
    ctypes.c_int.in_dll(mock, "count").value = 8
    names = "global_scratch_size global_scratch_align profile_scratch_size profile_scratch_align"
    metadata = SimpleNamespace(**dict.fromkeys(f"{names} launch_cooperative_grid launch_pdl".split(), 0))
    seen, grid = (ctypes.c_char * 512).in_dll(mock, "seen"), (ctypes.c_int * 3).in_dll(mock, "grid")
    for size in ((5, 3, 2), (0, 1, 1), (2**16, 2**15, 1)):  # Triton launches neither of the last two.
        records = []
        for kind in (driver.CudaLauncher, ours.launcher_cls):
            seen.raw, grid[:] = b"\xaa" * 512, [0, 0, 0]
            launch = kind(SimpleNamespace(signature=dict(enumerate(kinds))), metadata)
            launch(*size, 0, 0, (4, 1, 0), None, None, None, *arguments)
            records.append((seen.raw, grid[:]))
        assert records[0] == records[1]
        assert (grid[:] == list(size)) == (size == (5, 3, 2))
        assert not launch._own.cache_info().currsize
    launcher.stop_sharing()
    assert type(ours.launcher_cls(SimpleNamespace(signature=dict(enumerate(kinds))), metadata)) is driver.CudaLauncher


def test_the_driver_gets_the_same_bytes(tmp_path):
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(command, input=MOCK, text=True, check=True)
    folders = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    code = subprocess.run([sys.executable, __file__], env=os.environ | folders).returncode
    if code == 77:
        pytest.skip("this Triton keeps its own launchers")
    assert code == 0


if __name__ == "__main__":
    compare_with_triton()
