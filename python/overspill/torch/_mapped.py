"""Tensors that are mapped from files, and keeping their pages out of this process."""

import ctypes
import itertools
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import BudgetError

_FLOAT_BYTES = 4
_CACHED_BYTES = 64 << 20  # of a snapshot, while it is written
_MAPPED_BYTES = 8 << 20  # of a snapshot, before they are unmapped
_WATCH_SECONDS = 0.01
_LARGEST_PAGE_BYTES = 2 << 20
_MADV_PAGEOUT = 21


def load_mapped(path: str | os.PathLike[str], *, weights_only: bool = True) -> Any:
    """Opens what `torch.save` wrote, with every tensor left in the file until it is used.

    `OffloadAdamW.load_state_dict` takes such tensors a piece at a time, and keeps none.
    """
    return torch.load(os.fspath(path), map_location="cpu", mmap=True, weights_only=weights_only)


def _file_pages() -> int:
    return int(Path("/proc/self/statm").read_text().split()[2])


def _unmap_behind_readers(reference: "weakref.ref[mmap.mmap]") -> None:
    """`torch.save` offers no hook, and each page that it reads would stay in this process."""
    least = _file_pages()
    while (mapping := reference()) is not None:
        pages = _file_pages()
        least = min(least, pages)
        if (pages - least) * mmap.PAGESIZE > _MAPPED_BYTES:
            mapping.madvise(mmap.MADV_DONTNEED)  # the mapping is shared, so nothing is lost
            least = _file_pages()
        del mapping
        time.sleep(_WATCH_SECONDS)


class Snapshot:
    """Flat f32 tensors in a private file, which vanishes with the last of them."""

    def __init__(self, folder: str, lengths: Sequence[int]) -> None:
        self._lengths = lengths
        self._offsets = [0, *itertools.accumulate(_FLOAT_BYTES * each for each in lengths)]
        self._cached_bytes = 0
        os.makedirs(folder, exist_ok=True)
        # Asked first, since an allocation that fails has filled the disk for a moment.
        disk, needed = os.statvfs(folder), self._offsets[-1]
        if needed > (free := disk.f_bavail * disk.f_frsize):
            raise BudgetError(f"a state dict takes {needed} bytes in {folder}; {free} are free")
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        os.posix_fallocate(self._file.fileno(), 0, needed or 1)

    def close(self) -> None:
        self._file.close()

    def write(self, index: int, start: int, run: Tensor) -> None:
        self._file.seek(self._offsets[index] + _FLOAT_BYTES * start)
        self._cached_bytes += self._file.write(run.numpy().data)
        if self._cached_bytes >= _CACHED_BYTES:
            self._file.flush()
            os.fdatasync(self._file)
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._cached_bytes = 0

    def tensors(self) -> list[Tensor]:
        self._file.flush()
        mapping = mmap.mmap(self._file.fileno(), 0)
        if len(mapping) > _MAPPED_BYTES:
            watched = [weakref.ref(mapping)]
            threading.Thread(target=_unmap_behind_readers, args=watched, daemon=True).start()
        return [
            torch.frombuffer(mapping, dtype=torch.float32, offset=offset, count=length)
            if length
            else torch.empty(0, dtype=torch.float32, device="cpu")
            for offset, length in zip(self._offsets, self._lengths, strict=False)
        ]


class Evictor:
    """Gives back the pages of file-backed tensors once they are read. No value changes."""

    def __init__(self) -> None:
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        mappings = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
        self._files = [
            range(*(int(address, 16) for address in span.split(b"-")))
            for span, _access, _offset, _device, inode, *_ in mappings
            if int(inode)
        ]

    def evict(self, tensor: Tensor, start: int, stop: int) -> None:
        first, end = (tensor.data_ptr() + each * tensor.itemsize for each in (start, stop))
        for file in self._files:
            if first in file and tensor.is_contiguous():
                # A large page that the last run shared with this one can go only now.
                first = max(first - _LARGEST_PAGE_BYTES, file.start)
                first -= first % mmap.PAGESIZE
                self._madvise(first, min(end, file.stop) - first, _MADV_PAGEOUT)
                return
