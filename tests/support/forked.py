"""Ranks of torch.distributed over loopback. They are forked, which spares each the imports."""

import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist
from command import PATIENCE_SECONDS


def as_rank(work, rank, size, meeting):
    torch.set_num_threads(1)  # a forked process has none of OpenMP's threads
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    names |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    os.environ.update({name: str(value) for name, value in names.items()})
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
    work()


def exits_of(size, work):
    with tempfile.TemporaryDirectory() as meeting:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=as_rank, args=(work, i, size, meeting + "/file")) for i in range(size)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join(PATIENCE_SECONDS)
            each.kill()
    return [each.exitcode for each in ranks]


def on_ranks(size, work):
    if size == 1:
        work()
    else:
        assert exits_of(size, work) == [0] * size
