"""Optimizer offload for any PyTorch model.

The helpers for transformers' Trainer and for Lightning are in the modules `trainer` and
`lightning`, which import those packages.
"""

from ._adamw import OffloadAdamW
from ._mapped import load_mapped

__all__ = ["OffloadAdamW", "load_mapped"]
