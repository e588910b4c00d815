"""Any PyTorch model, or only its optimizer, under a memory budget.

The helpers for transformers' Trainer and for Lightning are in the modules `trainer` and
`lightning`, which import those packages.
"""

from ._adamw import OffloadAdamW
from ._loading import from_pretrained
from ._mapped import load_mapped
from ._model import free_optimizer_and_scheduler, offload, usage
from ._saving import save_file
from ._tensor import gather, is_offloaded

__all__ = [
    "OffloadAdamW",
    "free_optimizer_and_scheduler",
    "from_pretrained",
    "gather",
    "is_offloaded",
    "load_mapped",
    "offload",
    "save_file",
    "usage",
]
