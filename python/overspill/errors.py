"""The exceptions. Each stands for one `osp_status` of the C library."""

from collections.abc import Sequence
from typing import Any


class OverspillError(Exception):
    """The base of every error that Overspill raises."""

    rows: Sequence[dict[str, Any]] = ()  # what `generate` had finished by then


class UsageError(OverspillError, ValueError):
    """A wrong option or argument, or a call out of turn, such as one on a closed engine."""


class InputError(OverspillError, ValueError):
    """A broken model, dataset, configuration or checkpoint."""


class UnsupportedError(OverspillError, NotImplementedError):
    """Valid, but not something that Overspill does."""


class BudgetError(OverspillError, MemoryError):
    """The job does not fit in the memory budget or on the disk."""


class BusyError(BudgetError):
    """There is no room for a request until others have ended. `Engine.submit` waits instead."""


class ResourceError(OverspillError, OSError):
    """The operating system or the network failed."""


class DivergedError(OverspillError, ArithmeticError):
    """Training met non-finite gradients for too long."""


class StoppedError(OverspillError):
    """The job was asked to stop."""
