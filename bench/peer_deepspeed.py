"""DeepSpeed's side of the comparison, on the CPU. See peers.py for how it is called."""

import os

import deepspeed
import peers
import torch
from harness import HAS_BF16
from peer_torch import load, seconds_of, step_ids


def compile_ops():
    from deepspeed.ops import op_builder

    for name in ["AsyncIOBuilder", "CPUAdamBuilder"]:
        getattr(op_builder, name)().load()


def nvme_settings(scratch):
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


def train(folder, tokens, scratch, nvme):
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
    model = load(folder, torch.bfloat16 if HAS_BF16 else torch.float32).train()
    ids = step_ids(model, tokens)
    parts = ids.split(1) if nvme else [ids]
    config = {
        "train_micro_batch_size_per_gpu": len(parts[0]),
        "gradient_accumulation_steps": len(parts),
        "gradient_clipping": 1.0,
        "bf16": {"enabled": HAS_BF16},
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

    def step(parts):
        for ids in parts:
            engine.backward(engine(ids, labels=ids, use_cache=False).loss)
            engine.step()

    step([ids[:, :4] for ids in parts])
    return seconds_of(step, parts)


if __name__ == "__main__":
    peers.serve(globals())
