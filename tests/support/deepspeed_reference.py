"""Real DeepSpeed on the CPU, in a process of its own because it patches PyTorch.

    python deepspeed_reference.py JOBS RESULTS RANK RANKS

JOBS is a pickle of {name: (function's name, keyword arguments)}; RESULTS gets {name: result}.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import deepspeed
import recipes
import torch
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
from deepspeed.utils import safe_get_full_fp32_param


def full_weights(model):
    def full(parameter):
        master = safe_get_full_fp32_param(parameter)  # None outside ZeRO
        return (parameter if master is None else master).detach().float().clone()

    return {name: full(parameter) for name, parameter in model.named_parameters()}


def train(**arguments):
    return recipes.run_engine(deepspeed, full_weights, **arguments)


def train_with_own_parts(**arguments):
    return recipes.run_engine_with_own_parts(deepspeed, full_weights, **arguments)


def train_with_trainer(model, rows, config, flags):
    with tempfile.TemporaryDirectory() as folder:
        return recipes.run_trainer(model, rows, Path(folder), deepspeed=config, **flags)


def rates(scheduler, rate, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=rate)
    schedule = getattr(lr_schedules, scheduler["type"])(optimizer, **scheduler["params"])
    result = []
    for _ in range(steps):
        result.append(optimizer.param_groups[0]["lr"])
        schedule.step()
    return result


def scales(fp16, overflows):
    """Up to and including the step that ends the run, if one does."""
    scaler = DynamicLossScaler(
        init_scale=2 ** fp16["initial_scale_power"],
        scale_window=fp16["loss_scale_window"],
        min_scale=fp16["min_loss_scale"],
        delayed_shift=fp16["hysteresis"],
        consecutive_hysteresis=fp16["consecutive_hysteresis"],
    )
    result = []
    for overflow in overflows:
        result.append(scaler.cur_scale)
        try:
            scaler.update_scale(overflow)
        except Exception as failure:
            assert "already at minimum" in str(failure)
            break
    return result


def main(jobs_path, results_path, rank, ranks):
    # Its shared-memory collectives would take a minute to compile, and gloo does the same.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo"
    )
    deepspeed.init_distributed(
        "gloo",
        auto_mpi_discovery=False,
        init_method=f"file://{results_path}.store",
        rank=rank,
        world_size=ranks,
    )
    jobs = pickle.loads(jobs_path.read_bytes())
    results = {name: globals()[job](**arguments) for name, (job, arguments) in jobs.items()}
    if rank == 0:
        results_path.write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), *map(int, sys.argv[3:]))
