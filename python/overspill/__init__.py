"""Fine-tune and run Hugging Face language models under a hard memory budget."""

import importlib
from types import ModuleType

from . import _native
from .engine import Engine, Score, init_inference, initialize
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
from .events import Progress, Step

__all__ = [
    "BudgetError",
    "DivergedError",
    "Engine",
    "InputError",
    "OverspillError",
    "Progress",
    "ResourceError",
    "Score",
    "Step",
    "StoppedError",
    "UnsupportedError",
    "UsageError",
    "init_inference",
    "initialize",
]
__version__ = _native.from_c(_native.lib.osp_version())


def __getattr__(name: str) -> ModuleType:
    if name == "torch":  # on first use, since PyTorch is optional and slow to import
        return importlib.import_module(".torch", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
