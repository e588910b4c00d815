"""Any PyTorch model, or only its optimizer, under a memory budget.

It also has DeepSpeed's names, for `import overspill.torch as deepspeed`. The helpers for
transformers' Trainer and for Lightning are in the modules `trainer` and `lightning`, which import
those packages.
"""

from . import comm, ops, zero
from ._adamw import OffloadAdamW
from ._deepspeed import add_config_arguments, init_inference, initialize
from ._engine import DeepSpeedEngine, InferenceEngine
from ._launch import init_distributed
from ._loading import from_pretrained
from ._mapped import load_mapped
from ._model import free_optimizer_and_scheduler, offload, usage
from ._saving import save_file
from ._tensor import gather, is_offloaded
from .accelerator import get_accelerator
from .zero import HfDeepSpeedConfig

__all__ = [
    "DeepSpeedEngine",
    "HfDeepSpeedConfig",
    "InferenceEngine",
    "OffloadAdamW",
    "add_config_arguments",
    "comm",
    "free_optimizer_and_scheduler",
    "from_pretrained",
    "gather",
    "get_accelerator",
    "init_distributed",
    "init_inference",
    "initialize",
    "is_offloaded",
    "load_mapped",
    "offload",
    "ops",
    "save_file",
    "usage",
    "zero",
]
