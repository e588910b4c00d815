"""The C library, declared by its own header. Every call into `lib` releases the GIL."""

import re
from collections.abc import Callable
from typing import Any

import cffi

from . import errors
from ._prefix import PREFIX


def _declarations() -> str:
    """The header without what only a preprocessor understands."""
    header = (PREFIX / "include/overspill.h").read_text(encoding="utf-8")
    return re.sub(r"(?ms)^#ifdef __cplusplus.*?^#endif|^#[^\n]*", "", header)


ffi: Any = cffi.FFI()
ffi.cdef(_declarations())
lib: Any = ffi.dlopen(str(PREFIX / "lib/liboverspill.so.0"), ffi.RTLD_NOW | ffi.RTLD_NODELETE)

_EXCEPTIONS = {
    lib.OSP_ERROR_USAGE: errors.UsageError,
    lib.OSP_ERROR_INPUT: errors.InputError,
    lib.OSP_ERROR_UNSUPPORTED: errors.UnsupportedError,
    lib.OSP_ERROR_BUDGET: errors.BudgetError,
    lib.OSP_ERROR_SYSTEM: errors.ResourceError,
    lib.OSP_ERROR_DIVERGED: errors.DivergedError,
    lib.OSP_ERROR_STOPPED: errors.StoppedError,
    lib.OSP_ERROR_BUSY: errors.BusyError,
}


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function whose last parameter is an `osp_error *`, and raises if it fails."""
    error = ffi.new("osp_error *")
    result = function(*arguments, error)
    if not result:
        raise exception_of(error)
    return result


def exception_of(error: Any) -> errors.OverspillError:
    return _EXCEPTIONS[error.status](from_c(error.message))


def to_c(text: str) -> bytes:
    """A C string. A file name that is not UTF-8 gets its own bytes back."""
    if "\0" in text:
        raise errors.UsageError(f"{text!r:.80} holds a NUL character")
    return text.encode(errors="surrogateescape")


def from_c(text: Any) -> str:
    return str(ffi.string(text), errors="replace")
