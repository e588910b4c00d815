"""DeepSpeed's side of the comparison, on the CPU."""

import os
from collections.abc import Sequence
from typing import Any

import deepspeed
import torch

from bench.peers import optimizers
from bench.peers.pytorch import load, seconds_of, step_ids
from bench.support.machine import HAS_BF16


def compile_ops() -> None:
    from deepspeed.ops import op_builder

    for name in ["AsyncIOBuilder", "CPUAdamBuilder"]:
        getattr(op_builder, name)().load()


def nvme_settings(scratch: str) -> dict[str, Any]:
    """Stage 3 with the optimizer on disk. The parameters stay in RAM: that is faster, and smaller
    than five buffers for the largest of them."""
    return {
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 10**8,
            "reduce_bucket_size": 2 * 10**7,
            "offload_optimizer": {"device": "nvme", "nvme_path": scratch, "buffer_count": 4},
        },
        "aio": {"block_size": 4 << 20, "queue_depth": 8, "intra_op_parallelism": 2},
    }


def train(folder: str, tokens: int, scratch: str, nvme: bool, bf16: bool = HAS_BF16) -> float:
    """The seconds of a step, after a short one. On NVMe, memory allows a row at a time."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # one rank needs none
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    deepspeed.init_distributed(
        "gloo",
        auto_mpi_discovery=False,
        init_method=f"file://{scratch}/ranks",
        rank=0,
        world_size=1,
    )
    model = load(folder, torch.bfloat16 if bf16 else torch.float32).train()
    ids = step_ids(model, tokens)
    parts = ids.split(1) if nvme else [ids]
    config = {
        "train_micro_batch_size_per_gpu": len(parts[0]),
        "gradient_accumulation_steps": len(parts),
        "gradient_clipping": 1.0,
        "bf16": {"enabled": bf16},
    }
    recipe, optimizer = {"lr": 5e-5, "weight_decay": 0}, None
    if nvme:
        config |= nvme_settings(scratch) | {"optimizer": {"type": "AdamW", "params": recipe}}
    else:
        config["zero_optimization"] = {"stage": 1}
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **recipe)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=list(model.parameters()), optimizer=optimizer, config=config
    )

    def step(parts: Sequence[torch.Tensor]) -> None:
        for ids in parts:
            engine.backward(engine(ids, labels=ids, use_cache=False).loss)
            engine.step()

    step([ids[:, :4] for ids in parts])
    return seconds_of(step, parts)


def adamw_step(shape: str, kind: str, steps: int) -> float:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return optimizers.their_step(DeepSpeedCPUAdam, shape, kind, steps)
