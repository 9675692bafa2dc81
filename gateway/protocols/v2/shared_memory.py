"""Memory that a client on the same machine shares with the server, so that tensors skip the socket."""

from __future__ import annotations

import os
import stat
import weakref
from abc import ABC, abstractmethod
from typing import Any, Literal

from msgspec import Struct

from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import show

from ...errors import HttpError
from ...wire.v2.messages import Values, count_in, text_in

Place = Literal["system", "cuda"]

MAX_REGIONS = 4096
MAX_NAME_CHARS = 255
_FOLDER = "/dev/shm"


class Region(ABC):
    """Released once the last request that uses it has ended."""

    place: Place
    size: int
    details: dict[str, Any]  # What its status shows besides its name and size.
    registered = True

    @abstractmethod
    def read(self, offset: int, size: int) -> memoryview:
        """A copy, since a request may wait, or run again, after its client has reused the memory."""

    @abstractmethod
    def write(self, offset: int, data: bytes) -> None: ...


class SystemRegion(Region):
    """Read and written as a file. A mapping would kill the server if its client shrank the memory."""

    place = "system"

    def __init__(self, key: str, offset: int, size: int) -> None:
        name = key.removeprefix("/")
        if not name or "/" in name or "\0" in name or len(name) > MAX_NAME_CHARS:
            raise BadInput(f"key {show(key)} is not the name of a shared memory object")
        try:
            self._file = os.open(f"{_FOLDER}/{name}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise BadInput(f"cannot open shared memory {show(key)}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._file)
        if not stat.S_ISREG(os.fstat(self._file).st_mode):
            raise BadInput(f"key {show(key)} is not the name of a shared memory object")
        self._key, self._offset, self.size = key, offset, size
        self.details = {"key": key, "offset": offset}
        self._check_holds(size)

    def read(self, offset: int, size: int) -> memoryview:
        data = os.pread(self._file, size, self._offset + offset)
        if len(data) < size:
            raise BadInput(f"shared memory {show(self._key)} gave {len(data)} bytes of {size}")
        return memoryview(data)

    def write(self, offset: int, data: bytes) -> None:
        self._check_holds(offset + len(data))
        view = memoryview(data)
        while view:
            view = view[os.pwrite(self._file, view, self._offset + offset + len(data) - len(view)) :]

    def _check_holds(self, size: int) -> None:
        needed, found = self._offset + size, os.fstat(self._file).st_size
        if needed > found:
            raise BadInput(f"shared memory {show(self._key)} has {found} bytes, but {needed} are needed")


class Window(Struct):
    """The part of a region that one tensor uses."""

    name: str
    region: Region
    offset: int
    size: int

    def read(self) -> memoryview:
        return self.region.read(self.offset, self.size)

    def write(self, data: bytes, subject: str) -> dict[str, Any]:
        """Returns the parameters that tell the client where the data is."""
        if not self.region.registered:
            raise BadInput(f"region {show(self.name)} was unregistered while the request ran")
        if len(data) > self.size:
            raise BadInput(f"{subject} takes {len(data)} bytes, but shared_memory_byte_size is {self.size}")
        self.region.write(self.offset, data)
        where = {"shared_memory_region": self.name, "shared_memory_byte_size": len(data)}
        return where | {"shared_memory_offset": self.offset} if self.offset else where


class SharedMemory:
    """One server's regions. System and CUDA regions have their names in common."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes  # That one request may read.
        self._regions: dict[str, Region] = {}

    def register_system(self, name: str, key: str, offset: int, size: int) -> None:
        self._check_free(name, size)
        self._regions[name] = SystemRegion(key, offset, size)

    def register_cuda(self, name: str, handle: bytes, device: int, size: int) -> None:
        from .cuda_memory import CudaRegion

        self._check_free(name, size)
        self._regions[name] = CudaRegion(handle, device, size)

    def unregister(self, place: Place, name: str = "") -> None:
        """With no name, all of them. An unknown name is no error."""
        for found, region in list(self._regions.items()):
            if region.place == place and name in ("", found):
                region.registered = False
                del self._regions[found]

    def status(self, place: Place, name: str = "") -> list[dict[str, Any]]:
        regions = [
            {"name": found, **region.details, "byte_size": region.size}
            for found, region in self._regions.items()
            if region.place == place and name in ("", found)
        ]
        if name and not regions:
            raise HttpError(404, f"no {place} shared memory region is named {show(name)}")
        return regions

    def window(self, parameters: Values) -> Window | None:
        """Where a tensor with these parameters is, if it is in shared memory."""
        name = text_in(parameters, "shared_memory_region")
        if not name:
            return None
        region = self._regions.get(name)
        if region is None:
            raise BadInput(f"no shared memory region is named {show(name)}; register it first")
        offset, size = (count_in(parameters, f"shared_memory_{key}") for key in ("offset", "byte_size"))
        if not size:
            raise BadInput(f"a tensor in region {show(name)} needs shared_memory_byte_size")
        if offset + size > region.size:
            raise BadInput(
                f"region {show(name)} has {region.size} bytes, too few for {size} at offset {offset}"
            )
        return Window(name, region, offset, size)

    def _check_free(self, name: str, size: int) -> None:
        if not 0 < len(name) <= MAX_NAME_CHARS:
            raise BadInput(f"a region's name must have 1 to {MAX_NAME_CHARS} characters")
        if not size:
            raise BadInput("a region's byte_size must be above 0")
        if name in self._regions:
            raise BadInput(f"region {show(name)} is already registered")
        if len(self._regions) >= MAX_REGIONS:
            raise BadInput(f"{MAX_REGIONS} regions are registered, which is the limit")
