"""Prints the free bytes of each visible GPU. It is a script, so that the process that asks never starts CUDA."""

import ctypes


def free_memory() -> list[int]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        device, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), index)
        if not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):  # It fails on a GPU that is full.
            driver.cuCtxSetCurrent(context)
            driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
            driver.cuDevicePrimaryCtxRelease_v2(device)
        found.append(free.value)
    return found


if __name__ == "__main__":
    print(*free_memory())
