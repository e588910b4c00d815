"""Tensors that are mapped from files, and keeping their pages out of this process."""

import ctypes
import itertools
import mmap
import os
import re
import tempfile
import threading
import time
import weakref
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor

from ..errors import BudgetError, InputError

_CACHED_BYTES = 64 << 20  # of a file, while it is written
_MAPPED_BYTES = 8 << 20  # of snapshots, before they are unmapped
_WATCH_SECONDS = 0.01
_LARGEST_PAGE_BYTES = 2 << 20
_MADV_PAGEOUT = 21


def load_mapped(path: str | os.PathLike[str], *, weights_only: bool = True) -> Any:
    """Opens what `torch.save` wrote, with every tensor left in the file until it is used.

    `OffloadAdamW.load_state_dict` takes such tensors a piece at a time, and keeps none.
    """
    return load_checked(path, map_location="cpu", mmap=True, weights_only=weights_only)


def load_checked(path: str | os.PathLike[str], **options: Any) -> Any:
    """`torch.load` heeds no checksum. Those of all but the tensors' elements cost little."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                for each in archive.infolist():
                    if each.CRC and not re.fullmatch(r".*/data/\d+", each.filename):
                        archive.read(each)
        except Exception as error:
            raise InputError(
                f"{path} is damaged, or not an archive of torch.save: {error}"
            ) from error
    try:
        return torch.load(os.fspath(path), **options)
    except Exception as error:  # a pickle can fail in any way
        raise InputError(f"cannot load {path}: {error}") from error


_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _file_pages() -> int:
    return int(Path("/proc/self/statm").read_text().split()[2])


class _Watcher:
    """`torch.save` offers no hook, and each page that it reads would stay in this process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # with the thread, over what follows
        self._mappings: list[weakref.ref[torch.UntypedStorage]] = []
        self._process: int | None = None  # in which the thread runs

    def add(self, mapping: torch.UntypedStorage) -> None:
        with self._lock:
            self._mappings.append(weakref.ref(mapping))
            if self._process != os.getpid():
                self._process = os.getpid()
                threading.Thread(target=self._unmap_behind_readers, daemon=True).start()

    def _unmap_all(self) -> None:
        for mapping in [each() for each in self._mappings]:
            if mapping is not None:  # it is shared, so nothing is lost
                _madvise(mapping.data_ptr(), mapping.nbytes(), mmap.MADV_DONTNEED)

    def _unmap_behind_readers(self) -> None:
        least = _file_pages()
        while True:
            with self._lock:
                self._mappings = [each for each in self._mappings if each() is not None]
                if not self._mappings:
                    self._process = None
                    return
            least = min(least, pages := _file_pages())
            if (pages - least) * mmap.PAGESIZE > _MAPPED_BYTES:
                self._unmap_all()
                least = _file_pages()
            time.sleep(_WATCH_SECONDS)


_watcher = _Watcher()
os.register_at_fork(after_in_child=_watcher.__init__)  # type: ignore[misc]


def require_disk(folder: str | Path, count: int, purpose: str) -> None:
    """Asked first, since a write that fails has filled the disk for a moment."""
    disk = os.statvfs(folder)
    if count > (free := disk.f_bavail * disk.f_frsize):
        raise BudgetError(f"{purpose} takes {count} bytes in {folder}; {free} are free")


class UncachedWriter:
    """Writes tensors to a file, and lets no more than a little of it pile up in the page cache."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.cached_bytes = file, 0

    def write(self, run: Tensor) -> None:
        flat = run.contiguous().as_strided([run.numel()], [1])  # a tiny one may keep any stride
        self.cached_bytes += self._file.write(flat.view(torch.uint8).numpy().data)
        if self.cached_bytes >= _CACHED_BYTES:
            self.sync()

    def sync(self) -> None:
        self._file.flush()
        os.fdatasync(self._file)
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.cached_bytes = 0


class Snapshot:
    """Flat tensors in a private file, which vanishes with the last of them."""

    def __init__(self, folder: str, lengths: Sequence[int], dtype: torch.dtype) -> None:
        self._lengths, self._dtype = lengths, dtype
        self._offsets = [0, *itertools.accumulate(dtype.itemsize * each for each in lengths)]
        os.makedirs(folder, exist_ok=True)
        require_disk(folder, self._offsets[-1], "a state dict")
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._writer = UncachedWriter(self._file)
        os.posix_fallocate(self._file.fileno(), 0, self._offsets[-1] or 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, index: int, start: int, run: Tensor) -> None:
        self._file.seek(self._offsets[index] + self._dtype.itemsize * start)
        self._writer.write(run)

    def tensors(self) -> list[Tensor]:
        """Each has a storage of its own. A model has too many to keep a descriptor for each."""
        self._file.flush()
        if self._writer.cached_bytes > _LARGEST_PAGE_BYTES:
            self._writer.sync()
        path = f"/proc/self/fd/{self._file.fileno()}"
        mapping: Any = torch.UntypedStorage.from_file(
            path, shared=True, nbytes=self._offsets[-1] or 1
        )
        _watcher.add(mapping)
        tensors = []
        for offset, length in zip(self._offsets, self._lengths, strict=False):
            run: Any = (ctypes.c_char * (length * self._dtype.itemsize)).from_address(
                mapping.data_ptr() + offset
            )
            run.mapping = mapping
            empty = torch.empty(0, dtype=self._dtype, device="cpu")
            tensors.append(torch.frombuffer(run, dtype=self._dtype) if length else empty)
        return tensors


class Evictor:
    """Gives back the pages of file-backed tensors once they are read. No value changes."""

    def __init__(self) -> None:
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
                _madvise(first, min(end, file.stop) - first, _MADV_PAGEOUT)
                return
