"""DeepSpeed's `comm`, which has the names of `torch.distributed` and a few more."""

from typing import Any

import torch.distributed

from ._launch import init_distributed
from ._launch import local_rank as get_local_rank

__all__ = ["get_local_rank", "init_distributed"]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(torch.distributed, name)
