"""Keyword arguments as the command's flags."""

import contextlib
import enum
import json
import os
from collections.abc import Iterator, Mapping, Set
from typing import Any

from ._native import call, ffi, lib, to_c
from ._rows import plain
from .errors import UsageError

_REPEATED = "stop"  # the one flag that is given once for each value


def _text(value: object) -> str:
    if isinstance(value, enum.Enum):  # as TrainingArguments holds its choices
        value = value.value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return json.dumps(dict(value), default=plain)
    if isinstance(value, Set):  # its order differs between processes, which compare their options
        return ",".join(sorted(map(_text, value)))
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    if type(value).__name__ == "dtype":  # PyTorch's
        return str(value).removeprefix("torch.")
    return str(value)


def flags(options: Mapping[str, object]) -> Iterator[tuple[bytes, bytes]]:
    """Names and values for the library. An option that is None was not given."""
    for name, value in options.items():
        values = value if name == _REPEATED and isinstance(value, list | tuple | Set) else [value]
        for each in values:
            if callable(each):
                raise UsageError(f"{name} must be a plain value, not {each!r}")
            if each is not None:
                yield to_c(name), to_c(_text(each))


@contextlib.contextmanager
def native_options(options: Mapping[str, object]) -> Iterator[Any]:
    """An `osp_options *` for the length of a `with` block."""
    with ffi.gc(call(lib.osp_options_new), lib.osp_options_free) as native:
        for name, value in flags(options):
            call(lib.osp_options_set, native, name, value)
        yield native
