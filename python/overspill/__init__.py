"""Fine-tune and run Hugging Face language models under a hard memory budget."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    BudgetError,
    DivergedError,
    InputError,
    OverspillError,
    ResourceError,
    StoppedError,
    UnsupportedError,
    UsageError,
)
from .events import Evaluation, Progress, Step

if TYPE_CHECKING:
    from .engine import Engine, Score, init_inference, initialize
    from .requests import Reply, Request, Usage

    __version__: str

__all__ = [
    "BudgetError",
    "DivergedError",
    "Engine",
    "Evaluation",
    "InputError",
    "OverspillError",
    "Progress",
    "Reply",
    "Request",
    "ResourceError",
    "Score",
    "Step",
    "StoppedError",
    "UnsupportedError",
    "Usage",
    "UsageError",
    "init_inference",
    "initialize",
]


def __getattr__(name: str) -> Any:
    """Imports on first use: PyTorch is optional, and the command has no use for the binding."""
    if name == "torch":
        return importlib.import_module(".torch", __name__)
    if name in ("Reply", "Request", "Usage"):
        return getattr(importlib.import_module(".requests", __name__), name)
    if name in __all__:
        return getattr(importlib.import_module(".engine", __name__), name)
    if name == "__version__":
        from ._native import from_c, lib

        return from_c(lib.osp_version())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
