"""The GPUs that this process can really use, by asking NVIDIA's driver. No framework is imported."""

from __future__ import annotations

import ctypes

_LONGEST_NAME = 256


def visible_gpus() -> list[str]:
    """Their names. After this a forked child cannot use CUDA, so ask only once the model has loaded."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):  # Each returns 0 for success.
        return []
    names = []
    for ordinal in range(count.value):
        name = ctypes.create_string_buffer(_LONGEST_NAME)
        driver.cuDeviceGet(ctypes.pointer(device), ordinal)
        driver.cuDeviceGetName(name, _LONGEST_NAME, device)
        names.append(name.value.decode(errors="replace"))
    return names
