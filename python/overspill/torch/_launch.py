"""Joining the ranks that a launcher has started."""

import datetime
import os
from typing import Any

import torch
import torch.distributed as dist

# The rank, their number, and the rank on this host: torchrun's, which `deepspeed` and
# `accelerate launch` set too, and Open MPI's.
_TORCHRUN = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
_MPIRUN = tuple(f"OMPI_COMM_WORLD_{each}" for each in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def compute_device() -> torch.device:
    return torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts `torch.distributed`, unless it is running. Without a launcher, it has one rank."""
    if dist.is_initialized() or dist_init_required is False:
        return
    if auto_mpi_discovery and "RANK" not in os.environ and _MPIRUN[0] in os.environ:
        os.environ.update(zip(_TORCHRUN, (os.environ[each] for each in _MPIRUN), strict=True))
    if (device := compute_device()).type == "cuda":
        torch.cuda.set_device(device)
    backend = dist_backend or ("nccl" if device.type == "cuda" else "gloo")
    rank = rank if rank >= 0 else int(os.environ.get("RANK", "0"))
    count = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "1"))
    store = dist.HashStore() if count == 1 and not init_method else None  # type: ignore[attr-defined]
    if store is None and not init_method:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        if os.environ.get("LOCAL_WORLD_SIZE") == str(count):
            os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    dist.init_process_group(backend, init_method, timeout, count, rank, store)
