"""A client's GPU memory, opened by its CUDA IPC handle. Tensors are copied through the host."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from carpool.handlers.errors import BadInput, MissingExtra

from .shared_memory import Region

HANDLE_BYTES = 64


class CudaRegion(Region):
    place = "cuda"

    def __init__(self, handle: bytes, device: int, size: int) -> None:
        self._driver = driver = _driver()
        if len(handle) != HANDLE_BYTES:
            raise BadInput(f"raw_handle has {len(handle)} bytes, but a CUDA IPC handle has {HANDLE_BYTES}")
        (count,) = _checked(driver.cuDeviceGetCount())
        if not 0 <= device < count:
            raise BadInput(f"there is no GPU {device}: this server sees {count}")
        (gpu,) = _checked(driver.cuDeviceGet(device))
        (self._context,) = _checked(driver.cuDevicePrimaryCtxRetain(gpu))
        opened: list[Any] = []
        weakref.finalize(self, _release, driver, gpu, self._context, opened)
        ipc_handle = driver.CUipcMemHandle()
        ctypes.memmove(ipc_handle.getPtr(), handle, HANDLE_BYTES)
        with _current(driver, self._context):
            flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            opened += _checked(driver.cuIpcOpenMemHandle(ipc_handle, flags))
            base, extent = _checked(driver.cuMemGetAddressRange(opened[0]))
        self._address = int(opened[0])
        found = int(base) + extent - self._address
        if size > found:
            raise BadInput(f"the CUDA memory has {found} bytes, but byte_size is {size}")
        self.size, self.details = size, {"device_id": device}

    def read(self, offset: int, size: int) -> memoryview:
        copy = np.empty(size, np.uint8)
        with _current(self._driver, self._context):
            _checked(self._driver.cuMemcpyDtoH(copy.ctypes.data, self._address + offset, size))
        return memoryview(copy.data)

    def write(self, offset: int, data: bytes) -> None:
        source = np.frombuffer(data, np.uint8)
        with _current(self._driver, self._context):
            _checked(self._driver.cuMemcpyHtoD(self._address + offset, source.ctypes.data, len(data)))
            _checked(self._driver.cuCtxSynchronize())  # The copy may return before the GPU has it all.


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise BadInput(f"{MissingExtra('CUDA shared memory', 'cuda')}. It needs an NVIDIA GPU too") from None
    try:
        _checked(driver.cuInit(0))
    except (RuntimeError, OSError, BadInput) as error:
        raise BadInput(
            f"CUDA shared memory needs an NVIDIA GPU, and none works here: {error!s:.200}"
        ) from None
    return driver


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    status, *values = returned
    if int(status):
        raise BadInput(f"CUDA refused: {status.name}")
    return tuple(values)


@contextmanager
def _current(driver: Any, context: Any) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _release(driver: Any, gpu: Any, context: Any, opened: list[Any]) -> None:
    with suppress(BadInput), _current(driver, context):
        for address in opened:
            driver.cuIpcCloseMemHandle(address)
    driver.cuDevicePrimaryCtxRelease(gpu)
