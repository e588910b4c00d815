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

_REPEATED = ("stop", "stop_strings", "column")  # flags that are given once for each value
# Arguments of transformers' generate that have no flag of their own.
_GENERATION_KEYS = frozenset(
    [
        "bad_words_ids",
        "begin_suppress_tokens",
        "bos_token_id",
        "cache_implementation",
        "early_stopping",
        "eos_token_id",
        "epsilon_cutoff",
        "eta_cutoff",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "length_penalty",
        "num_beams",
        "pad_token_id",
        "penalty_alpha",
        "renormalize_logits",
        "sequence_bias",
        "suppress_tokens",
        "use_cache",
    ]
)


def _plain_or_text(value: object) -> object:
    """Never null, which would count as missing. A key that is read refuses text by its name."""
    return _text(value) if (converted := plain(value)) is None else converted


def _text(value: object) -> str:
    if isinstance(value, enum.Enum):  # as TrainingArguments holds its choices
        value = value.value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        try:
            return json.dumps(dict(value), default=_plain_or_text)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"{value!r:.80} cannot be written as JSON: {error}") from error
    if isinstance(value, Set):  # its order differs between processes, which compare their options
        return ",".join(sorted(map(_text, value)))
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    if type(value).__name__ == "dtype":  # PyTorch's
        return str(value).removeprefix("torch.")
    return str(value)


def gathered(options: Mapping[str, Any], usual_config: object = None) -> dict[str, Any]:
    """With classes as mappings, and transformers' other keys in a `generation_config`."""
    result = {name: value for name, value in options.items() if name not in _GENERATION_KEYS}
    if hasattr(result.get("json_schema"), "model_json_schema"):  # a Pydantic model
        result["json_schema"] = result["json_schema"].model_json_schema()
    if hasattr(result.get("generation_config"), "to_diff_dict"):  # transformers'
        result["generation_config"] = result["generation_config"].to_diff_dict()
    if isinstance(columns := result.get("column"), Mapping):
        result["column"] = [f"{ours}={theirs or ''}" for ours, theirs in columns.items()]
    if keys := {name: options[name] for name in options if name in _GENERATION_KEYS}:
        given = result.get("generation_config") or usual_config or {}
        if not isinstance(given, Mapping):
            raise UsageError(f"put {', '.join(keys)} into the generation_config")
        result["generation_config"] = {**given, **{k: v for k, v in keys.items() if v is not None}}
    return result


def flags(options: Mapping[str, object]) -> Iterator[tuple[bytes, bytes]]:
    """Names and values for the library. An option that is None was not given."""
    for name, value in options.items():
        values = value if name in _REPEATED and isinstance(value, list | tuple | Set) else [value]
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
